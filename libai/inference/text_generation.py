"""The import path of TextGenerationPipeline, which is not available yet."""

from libai.inference.unavailable import TextGenerationPipeline

__all__ = ["TextGenerationPipeline"]
