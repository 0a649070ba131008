"""The import path of TextClassificationPipeline, which is not available yet."""

from libai.inference.unavailable import TextClassificationPipeline

__all__ = ["TextClassificationPipeline"]
