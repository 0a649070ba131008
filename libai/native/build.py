"""Compiles the C++ plug-in once per machine. Importable without OneFlow."""


def ensure_built() -> None:
    """Compile the plug-in if this machine's cache lacks it. There are no sources to compile yet."""
