"""Swin's geometry: which tokens share a window, and how far apart two tokens of a window are."""

from dataclasses import dataclass

import numpy as np

from libai import parallel
from libai.parallel import shards
from libai.runtime import flow


@dataclass(frozen=True)
class Windows:
    """Square windows of side `size` over a map of `height` x `width` tokens, moved down and right by `shift`.

    Windows that stick out at the bottom or the right wrap around. If `size` does not divide the map, it is
    first padded there with tokens of zeros.
    """

    height: int
    width: int
    size: int
    shift: int

    @classmethod
    def of_block(cls, grid: tuple[int, int], window_size: int, index: int) -> "Windows":
        """Odd blocks shift by half a window, unless the map's shorter side fits in one window."""
        shifted = index % 2 and min(grid) > window_size
        return cls(*grid, min(window_size, *grid), window_size // 2 if shifted else 0)

    @property
    def padded(self) -> tuple[int, int]:
        return self.height + -self.height % self.size, self.width + -self.width % self.size

    @property
    def count(self) -> int:
        return self.padded[0] * self.padded[1] // self.size**2

    def _cut(self, values: np.ndarray) -> np.ndarray:
        """Values on the padded map, as [windows, tokens of a window]."""
        size, rolled = self.size, np.roll(values, (-self.shift, -self.shift), axis=(0, 1))
        return rolled.reshape(len(values) // size, size, -1, size).swapaxes(1, 2).reshape(-1, size * size)

    def order(self) -> np.ndarray:
        """The token at each place of [tokens of a window, windows], flattened. Padding is one past the last token."""
        tokens = np.full(self.padded, self.height * self.width)
        tokens[: self.height, : self.width] = np.arange(self.height * self.width).reshape(self.height, -1)
        return self._cut(tokens).T.flatten()

    def places(self) -> np.ndarray:
        """The inverse of `order`: the place of each token of the map."""
        return np.argsort(self.order())[: self.height * self.width]

    def mask(self) -> np.ndarray:
        """[windows, queries, keys]: -100 between tokens that share a window only by wrapping around, else 0."""
        rows, columns = np.indices(self.padded)
        side = self._cut(2 * (rows < self.shift) + (columns < self.shift))
        return np.where(side[:, :, None] == side[:, None, :], 0, -100).astype(np.float32)

    def offsets(self) -> np.ndarray:
        """[2 * size - 1, 2 * size - 1, 2]: every (rows, columns) by which a query can lie beyond a key."""
        return np.indices((2 * self.size - 1,) * 2).transpose(1, 2, 0) - (self.size - 1)

    def offset_index(self) -> np.ndarray:
        """[queries, keys]: the number of each pair's offset among the flattened `offsets`."""
        points = np.indices((self.size,) * 2).reshape(2, -1)
        rows, columns = points[:, :, None] - points[:, None, :] + self.size - 1
        return rows * (2 * self.size - 1) + columns


def constant(values: np.ndarray, layer_idx: int) -> flow.Tensor:
    """`values` for a buffer, whole on every rank of the layer's stage."""
    local = flow.tensor(np.ascontiguousarray(values))
    return shards.from_local(local, values.shape, parallel.get_layer_placement(layer_idx), parallel.sbp())
