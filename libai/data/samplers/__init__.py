"""Which samples each data rank reads, and in which order."""

from libai.data.samplers.samplers import CyclicSampler, SingleRoundSampler

__all__ = ["CyclicSampler", "SingleRoundSampler"]
