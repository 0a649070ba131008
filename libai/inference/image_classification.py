"""The import path of ImageClassificationPipeline, which is not available yet."""

from libai.inference.unavailable import ImageClassificationPipeline

__all__ = ["ImageClassificationPipeline"]
