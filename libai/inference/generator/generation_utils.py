"""The import path of Generator, which is not available yet."""

from libai.inference.unavailable import Generator

__all__ = ["Generator"]
