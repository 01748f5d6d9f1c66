"""Repeating a step on a GPU as one CUDA graph, since launching its fifty kernels takes twice as long as they run."""

from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor

_RECORDED: "WeakSet[Replay]" = WeakSet()


class Replay:
    """Runs `work`, which keeps all its state in tensors that it changes in place, on inputs of one shape.

    Graphs on one device share their scratch memory, so a result holds only until the next call to any of them.
    """

    def __init__(self) -> None:
        self._warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
        # Libraries set themselves up in the first call, which they cannot do under recording.
        if not (given.is_cuda and self._warm):
            self._warm = True
            return work(given)
        with torch.cuda.device(given.device):
            graph = self._graph or self._record(work, given)
            self._input.copy_(given)
            graph.replay()
        return self._output

    def _record(self, work: Callable[[Tensor], Tensor], given: Tensor) -> torch.cuda.CUDAGraph:
        self._input: Tensor = torch.empty_like(given)
        others = [other._graph for other in _RECORDED if other._graph and other._input.device == given.device]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=others[0].pool() if others else None, stream=torch.cuda.Stream()):
            self._output: Tensor = work(self._input)
        self._graph = graph
        _RECORDED.add(self)
        return graph
