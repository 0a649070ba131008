"""The precision of matrix products."""


def effective(requested: bool, device_type: str) -> str:
    """The precision that a run gets if it asks, or does not ask, for mixed precision."""
    return "bfloat16" if requested and device_type == "cuda" else "float32"
