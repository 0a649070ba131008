"""Share one global order of samples among the data ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized

from libai import parallel
from libai.data.order import sample_indices
from libai.errors import ConfigError, DataError
from libai.runtime import flow
from libai.utils.checks import check_count


class _Sampler(flow.utils.data.Sampler):
    def __init__(
        self, dataset: Sized, batch: int, shuffle: bool, rank: int | None, ranks: int | None, seed: int
    ) -> None:
        self.dataset = dataset
        self.data_size = len(dataset)
        self.micro_batch_size = batch
        self.shuffle = shuffle
        self.data_parallel_rank = parallel.get_data_parallel_rank() if rank is None else rank
        self.data_parallel_size = parallel.get_data_parallel_size() if ranks is None else ranks
        self.seed = seed
        if self.data_size == 0:
            raise DataError(f"The data set {type(dataset).__name__} is empty. Check its path and filters.")
        check_count("micro_batch_size", batch, 1)
        if not 0 <= self.data_parallel_rank < self.data_parallel_size:
            raise ConfigError(
                f"data_parallel_rank={self.data_parallel_rank} must be from 0 to below "
                f"data_parallel_size={self.data_parallel_size}. Leave both out to use the run's layout."
            )

    def indices_at(self, position: int, count: int) -> list[int]:
        """The data set's indices at `count` consecutive positions of the global order."""
        return sample_indices(position, count, self.data_size, self.seed, self.shuffle)


class CyclicSampler(_Sampler):
    """Endless micro-batches of indices for training. Each epoch has every sample once.

    Micro-batch k of data rank r starts at position consumed_samples + (k * ranks + r) * micro_batch_size,
    so a batch may straddle two epochs. Rank and size default to those of the run.
    """

    def __init__(
        self,
        dataset: Sized,
        micro_batch_size: int,
        shuffle: bool = False,
        consumed_samples: int = 0,
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(dataset, micro_batch_size, shuffle, data_parallel_rank, data_parallel_size, seed)
        self.set_consumed_samples(consumed_samples)

    def set_consumed_samples(self, consumed_samples: int) -> None:
        """Start the next iteration after this many samples, counted over all ranks."""
        if consumed_samples < 0:
            raise ConfigError(f"consumed_samples={consumed_samples} must be 0 or more.")
        self.consumed_samples = consumed_samples

    def set_epoch(self, epoch: int) -> None:
        """Start the next iteration at the beginning of this epoch."""
        self.set_consumed_samples(epoch * self.data_size)

    def __iter__(self) -> Iterator[list[int]]:
        micro = self.micro_batch_size
        first = self.consumed_samples + self.data_parallel_rank * micro
        return (self.indices_at(p, micro) for p in itertools.count(first, self.data_parallel_size * micro))

    def __len__(self) -> int:
        return self.data_size


class SingleRoundSampler(_Sampler):
    """One pass for evaluation. Each data rank takes a block of the order.

    All ranks yield batches of the same sizes: a rank that is one sample short ends with index 0 as padding.
    """

    def __init__(
        self,
        dataset: Sized,
        micro_batch_size: int,
        shuffle: bool = False,
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(dataset, micro_batch_size, shuffle, data_parallel_rank, data_parallel_size, seed)
        self.drop_last = drop_last
        self.limit(self.data_size)

    def limit(self, n: int) -> None:
        """Keep only the first `n` samples of the order, before they are shared among the ranks."""
        self.num_samples = max(0, min(int(n), self.data_size))
        if self.drop_last:
            self.num_samples -= self.num_samples % (self.micro_batch_size * self.data_parallel_size)

    @property
    def num_real(self) -> int:
        """How many of this rank's indices are real. Padding comes after them."""
        return len(self._block(self.data_parallel_rank))

    def _block(self, rank: int) -> range:
        each, extra = divmod(self.num_samples, self.data_parallel_size)
        start = rank * each + min(rank, extra)
        return range(start, start + each + (rank < extra))

    def batch_at(self, step: int, rank: int) -> list[int]:
        """The indices that a data rank reads at a step."""
        rows = slice(step * self.micro_batch_size, (step + 1) * self.micro_batch_size)
        real, padded = self._block(rank)[rows], self._block(0)[rows]
        return self.indices_at(real.start, len(real)) + [0] * (len(padded) - len(real))

    def __iter__(self) -> Iterator[list[int]]:
        return (self.batch_at(step, self.data_parallel_rank) for step in range(len(self)))

    def __len__(self) -> int:
        return -(-len(self._block(0)) // self.micro_batch_size)
