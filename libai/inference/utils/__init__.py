"""Data that pipelines use, at the original LiBai's import path."""
