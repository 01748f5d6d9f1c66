"""Running part of a model's stack of blocks through the model's own forward method."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from defeater.backends.language.fast import attention
from defeater.backends.language.fast.attention import Attention
from defeater.backends.language.fast.fusion import kernels_for, quicken
from defeater.backends.language.path import Head
from defeater.backends.language.sites import Sites
from defeater.backends.language.visits import Visit
from defeater.backends.runtime.hooks import Stop, Visitor, main_input, twin, visiting

# This many logits a row stay in a CPU's cache while they are reduced. A GPU wants few, large launches.
_TILE_WIDTH = {"cpu": 1024, "cuda": 32_768}


class Stack(Head):
    """A twin of the model whose first blocks can be skipped. Boundary n is the input of block n.

    It is also the fast path's `Head`: the model's own output layer, then whatever its forward method does to logits.
    """

    def __init__(self, sites: Sites, device: torch.device) -> None:
        self.sites, self.device, self.model = sites, device, twin(sites.model)
        self.depth = len(sites.blocks)
        self.boundaries = [f"{block}:input" for block in sites.blocks] + sites.blocks[-1:]
        self.output = self.model.get_output_embeddings()
        if not self.depth or type(self.output) is not nn.Linear:
            raise ValueError("it is not a stack of blocks with a linear output layer")
        if not self.model._can_set_attn_implementation():
            raise ValueError("it has an attention routine of its own, or none")
        for module in self.model.modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = attention.NAME
        quicken(self.model)
        for index, path in enumerate(sites.blocks):
            block = self.model.get_submodule(path)
            block.forward = partial(self._gate, index, block.forward)
        self.output.forward = self._stand_in  # type: ignore[assignment]
        self._first = self.depth
        self._logits: Tensor | None = None
        self._states: Tensor | None = None
        probe = torch.linspace(-100, 100, sites.vocabulary, dtype=self.model.dtype, device=self.output.weight.device)
        self._reshapes_logits = not torch.equal(self._finish(probe[None].clone())[0].float(), probe.float())

    def stage(self, site: str) -> int:
        """The last boundary from which a pass still reaches the site, or -1 if it lies before the first."""
        if site == f"{self.boundaries[-1]}:update":
            return self.depth - 1
        order = self.sites[self._alias(site)].order
        return sum(self.sites[boundary].order <= order for boundary in self.boundaries) - 1

    def run(
        self,
        ids: Tensor,
        positions: Tensor,
        mixing: Attention,
        visits: Sequence[Visit],
        start: int = -1,
        hidden: Tensor | None = None,
    ) -> Tensor | None:
        """From `hidden` at boundary `start`, to the output layer's input, unless a visitor stops the pass sooner."""
        skipped = self.sites.blocks[: max(start, 0)]
        ordered = sorted(visits, key=lambda visit: self.sites[visit[0]].order)
        ordered = [(self._alias(site) if site in skipped else site, visitor) for site, visitor in ordered]
        resume: list[tuple[str, Visitor]] = [] if start < 0 else [(self.boundaries[start], lambda *_: hidden)]
        self._first, token = start, attention.current.set(mixing)
        try:
            with visiting(self.model, resume + ordered), suppress(Stop):
                self.model(input_ids=ids, position_ids=positions, use_cache=False)
            return self._states
        finally:
            attention.current.reset(token)
            self._first, self._states = self.depth, None

    def tiles(self, states: Tensor) -> Iterator[Tensor]:
        width = _TILE_WIDTH.get(states.device.type, 1024)
        for start in range(0, self.sites.vocabulary, width):
            yield self.columns(states, slice(start, min(start + width, self.sites.vocabulary)))

    def columns(self, states: Tensor, tokens: Tensor | slice) -> Tensor:
        weight, bias = self.output.weight, self.output.bias
        logits = nn.functional.linear(states.to(weight.device), weight[tokens], None if bias is None else bias[tokens])
        return self._finish(logits) if self._reshapes_logits else logits

    def log_total(self, logits: Tensor) -> Tensor:
        return kernels.log_total(logits) if (kernels := kernels_for(logits)) else super().log_total(logits)

    def _alias(self, site: str) -> str:
        """A block's output, where it is the next block's input, is visited there: the block itself can be skipped."""
        if site in self.sites.blocks:
            following = self.boundaries[self.sites.blocks.index(site) + 1]
            if self.sites[following].tensor == self.sites[site].tensor:
                return following
        return site

    def _gate(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index < self._first:
            return main_input(args, kwargs)
        mixing = attention.current.get()
        mixing.layer, mixing.calls = index, 0
        output = forward(*args, **kwargs)
        if mixing.calls != 1:
            raise ValueError("its blocks do not each attend once through the Transformers attention interface")
        return output

    def _stand_in(self, states: Tensor) -> Tensor:
        if self._logits is None:
            self._states = states
            raise Stop
        return self._logits

    def _finish(self, logits: Tensor) -> Tensor:
        """Caps and scales, by a pass that skips every block and is handed these logits as the output layer's."""
        self._logits = logits.view(1, -1, logits.shape[-1])
        try:
            ids = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            return self.model(input_ids=ids, use_cache=False).logits.view(logits.shape)
        finally:
            self._logits = None
