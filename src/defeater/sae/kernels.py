"""The products of a training step, of which only the first needs every latent.

On a CPU the rest touch just the active latents. On a GPU, dense 16-bit products are quicker than gathering rows.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear

_GROUP = 16
_PLACES = 2**10  # ranking gives up this many of float32's last steps: one part in 8,000
_BLOCK = 512  # rows that are worked on together, while they are still in the processor's cache
_WORTH_QUANTISING = 2**28  # multiplications


def largest(scores: Tensor, count: int) -> Tensor:
    """Where each row's `count` largest scores are, in no order. Near ties may go either way.

    They all lie in the `count` groups with the largest maxima, so only those groups are searched.
    """
    rows, width = scores.shape
    groups = width // _GROUP
    if width % _GROUP or groups < 4 * count:
        return _top(scores, count)
    grouped = scores.view(rows, _GROUP, groups)
    best = _top(grouped.amax(1), count)
    found = _top(grouped.gather(2, best[:, None].expand(rows, _GROUP, count)).flatten(1), count)
    return best.gather(1, found % count) + found // count * groups


def _top(scores: Tensor, count: int) -> Tensor:
    """NumPy partitions values faster than torch finds their places, so a short row's places ride in its last bits."""
    if not scores.is_cpu or scores.dtype != torch.float32 or scores.shape[1] > _PLACES:
        return scores.topk(count, sorted=False).indices
    keys = (scores.view(torch.int32) & -_PLACES).bitwise_or_(torch.arange(scores.shape[1], dtype=torch.int32))
    keys.view(torch.float32).numpy().partition(-count)
    return (keys[:, -count:] & (_PLACES - 1)).long()


def winners(scores: Tensor, k: int, across_rows: bool) -> Tensor:
    """The flat indices of k scores for each row, or of as many over all the rows. Earlier rows come first."""
    rows, width = scores.shape
    if across_rows:
        return largest(scores.view(1, -1), k * rows)[0].sort().values
    return (largest(scores, k) + torch.arange(0, rows * width, width, device=scores.device)[:, None]).flatten()


class SparseCode:
    """The active latents of a batch as (row, latent) pairs, with one value for each pair."""

    def __init__(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int, across_rows: bool) -> None:
        width = len(encoder)
        block = len(x) if across_rows else _BLOCK
        score = _Screen(x, encoder, bias)
        flats = []
        for at in range(0, len(x), block):
            scores = score(slice(at, at + block))
            flats.append(at * width + (won := winners(scores, k, across_rows)))
            if across_rows:
                self._lowest = scores.take(won).min()
        flat = torch.cat(flats)
        rows, self.latents = flat // width, flat % width
        self._row_starts = torch.searchsorted(rows, torch.arange(len(x)))
        # In order of latent, the larger matrix is read once from end to end.
        self._sorted_latents, self._order = self.latents.sort(stable=True)
        self._sorted_rows = rows[self._order]
        self._latent_starts = torch.searchsorted(self._sorted_latents, torch.arange(width))
        self.values = (self.dots(x, encoder) + bias[self.latents]).relu()

    def cut_off(self) -> Tensor:
        """The lowest score that won across rows. The lowest exact value would be too low, by the screen's error."""
        return self._lowest.relu()

    @staticmethod
    def operand(matrix: Tensor) -> Tensor:
        return matrix

    def dots(self, by_row: Tensor, by_latent: Tensor) -> Tensor:
        """`by_row @ by_latent.T`, at the active pairs."""
        backward = torch.ops.aten._embedding_bag_per_sample_weights_backward
        dots = backward(by_latent, by_row, self._sorted_rows, self._latent_starts, self._sorted_latents, 0)
        return torch.empty_like(dots).scatter_(0, self._order, dots)

    def decode(self, by_latent: Tensor) -> Tensor:
        return embedding_bag(self.latents, by_latent, self._row_starts, mode="sum", per_sample_weights=self.values)

    def collect(self, values: Tensor, by_row: Tensor) -> Tensor:
        """For each latent, the sum of its rows weighted by `values`."""
        rows, weights = self._sorted_rows, values[self._order]
        return embedding_bag(rows, by_row, self._latent_starts, mode="sum", per_sample_weights=weights)

    def totals(self, values: Tensor) -> Tensor:
        """For each latent, the sum of its `values`."""
        return torch.bincount(self.latents, values, len(self._latent_starts))


class _Screen:
    """Pre-activations that need only be good enough to rank, since the winners are computed again in float32."""

    def __init__(self, x: Tensor, encoder: Tensor, bias: Tensor) -> None:
        self._x, self._encoder, self._bias = x, encoder, bias
        self._scales: Tensor | None = None
        if len(x) * encoder.numel() < _WORTH_QUANTISING or not _has_integer_products():
            return
        # Eight bits by seven: AVX2 adds pairs of products in 16 bits, which a full eight by eight would overflow.
        steps = _extent(x, 0) / 127
        weights = torch.empty_like(encoder, dtype=torch.int8)
        self._scales, sums = torch.empty_like(bias), torch.empty_like(bias)
        for at in range(0, len(encoder), _BLOCK):
            block = encoder[(some := slice(at, at + _BLOCK))] * steps
            self._scales[some] = _extent(block, 1) / 63
            weights[some] = block.div_(self._scales[some, None]).round_()
            sums[some] = block.sum(1)
        self._x = (x / steps).add_(128.5).to(torch.uint8)
        self._bias = bias - 128 * self._scales * sums
        self._encoder = torch.ops.onednn.qlinear_prepack(weights, list(x.shape))

    def __call__(self, rows: slice) -> Tensor:
        if self._scales is None:
            return linear(self._x[rows], self._encoder, self._bias)
        zeros = torch.zeros(len(self._scales), dtype=torch.long)
        return torch.ops.onednn.qlinear_pointwise(
            self._x[rows], 1.0, 0, self._encoder, self._scales, zeros, self._bias, 1.0, 0, torch.float32, "none", [], ""
        )


def _extent(matrix: Tensor, axis: int) -> Tensor:
    return torch.maximum(matrix.amax(axis), -matrix.amin(axis)).clamp(min=1e-12)


def _has_integer_products() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class DenseCode:
    """The same operations through bfloat16 matrices. Nothing here waits for the device, or adds in a varying order."""

    def __init__(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int, across_rows: bool) -> None:
        scores = linear(x, self.operand(encoder), self.operand(bias))
        self._flat = winners(scores, k, across_rows)
        self.latents = self._flat % len(encoder)
        self.values = scores.take(self._flat).relu().float()
        self._matrix = scores.zero_()

    def cut_off(self) -> Tensor:
        return self.values.min()

    @staticmethod
    def operand(matrix: Tensor) -> Tensor:
        return matrix.bfloat16()

    def dots(self, by_row: Tensor, by_latent: Tensor) -> Tensor:
        return linear(by_row, by_latent).take(self._flat).float()

    def decode(self, by_latent: Tensor) -> Tensor:
        return (self._dense(self.values) @ by_latent).float()

    def collect(self, values: Tensor, by_row: Tensor) -> Tensor:
        return (self._dense(values).T @ by_row).float()

    def totals(self, values: Tensor) -> Tensor:
        return self._dense(values).sum(0, dtype=torch.float32)

    def _dense(self, values: Tensor) -> Tensor:
        self._matrix.view(-1).scatter_(0, self._flat, self.operand(values))
        return self._matrix
