"""Using a trained model."""

from libai.inference.sampling import sample_tokens

__all__ = ["sample_tokens"]
