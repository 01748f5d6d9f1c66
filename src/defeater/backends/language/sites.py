"""Which tensor a site's name means, learnt by watching one tiny forward pass."""

import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from defeater.backends.language.hook_names import HOOK_NAME, block_hooks
from defeater.backends.runtime.hooks import main_input, main_output, parse_site
from defeater.errors import InputError, nearest

_PROBE = [[5, 6, 7], [5, 6, 8]]


@dataclass(frozen=True)
class Place:
    order: int  # in the forward pass
    width: int
    tensor: int  # equal for sites that hold the very same tensor


class Sites:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model
        self.paths = {module: path for path, module in model.named_modules()}
        seen = self._watch(device)
        self.places = {site: Place(order, one.shape[-1], id(one)) for order, (site, one) in enumerate(seen.items())}
        self.places |= {
            f"{site}:update": Place(place.order, place.width, 0)
            for site, place in self.places.items()
            if (given := self.places.get(f"{site}:input")) and given.width == place.width
        }
        self.widest = max(place.width for place in self.places.values())
        stacks = [
            [self.paths[block] for block in stack]
            for stack in model.modules()
            if isinstance(stack, nn.ModuleList) and all(self.paths[block] in self.places for block in stack)
        ]
        self.blocks: list[str] = max(stacks, key=len, default=[])
        self.hooks = [block_hooks(block, seen) for block in self.blocks]
        self.middles = {hooks["hook_resid_mid"] for hooks in self.hooks if "hook_resid_mid" in hooks}

    def resolve(self, site: str) -> str:
        """The canonical name of a module path, a TransformerLens hook name or a sparsify name."""
        if site in self.places:
            return site
        name = re.sub(r"\.(input|output)$", r":\1", re.sub(r"\[(\d+)\]", r".\1", site)).removesuffix(":output")
        path, view = parse_site(name)
        # Sparsify's names lie under the base model, and those of a text model within a multimodal one deeper still.
        roots = {f"{self.model.base_model_prefix}.", *(block.rsplit(".", 2)[0] + "." for block in self.blocks[:1])}
        known = [root + path for root in ("", *sorted(roots)) if self._has(root + path)]
        found = self._hook(path) or next(iter(known), None)
        if found and (found := found if view == "output" else f"{found}:{view}") in self.places:
            return found
        if known and view in ("output", "input", "update"):
            raise InputError(
                f"{site!r} does not hold one vector for each token, once in a forward pass, before the logits",
                self._advice(),
            )
        raise InputError(f"this model has no site {site!r}", nearest(site, self.places) + self._advice())

    def __getitem__(self, site: str) -> Place:
        return self.places[self.resolve(site)]

    def _advice(self) -> str:
        blocks = f"Its blocks are {self.blocks[0]} to {self.blocks[-1]}. " if self.blocks else ""
        return f"{blocks}A site is a module path, alone or followed by :input or :update, or a hook name."

    def _has(self, path: str) -> bool:
        return path in self.paths.values()

    def _hook(self, name: str) -> str | None:
        if name == "hook_embed":
            return self.paths[self.model.get_input_embeddings()]
        match = HOOK_NAME.fullmatch(name)
        if not match or int(match[1]) >= len(self.blocks):
            return None
        hooks = self.hooks[int(match[1])]
        if match[2] not in hooks:
            raise InputError(
                f"the blocks of this architecture have no {match[2]} that can be placed with certainty",
                f"Give a module path, or one of: {', '.join(hooks)}.",
            )
        return hooks[match[2]]

    def _watch(self, device: torch.device) -> dict[str, Tensor]:
        """Every site that holds one vector a token, in the order of the forward pass."""
        seen: list[tuple[str, Any]] = []

        def entering(path: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.append((f"{path}:input", main_input(args, kwargs)))

        def leaving(path: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            seen.append((path, main_output(output)))

        ids = torch.tensor(_PROBE, device=device)
        with ExitStack() as hooks, torch.no_grad():
            for module, path in self.paths.items():
                if path and module is not self.model.get_output_embeddings():
                    hooks.enter_context(module.register_forward_pre_hook(partial(entering, path), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(leaving, path)))
            logits = self.model(input_ids=ids, use_cache=False).logits.float()
        self.vocabulary = logits.shape[-1]
        before, after = (logits[0, :-1] - logits[1, :-1]).abs().max(), (logits[0, -1] - logits[1, -1]).abs().max()
        if before > after / 20 and before > 100 * torch.finfo(self.model.dtype).eps * logits.abs().max():
            raise InputError("this model reads later tokens, so it is not causal", "Name a causal language model.")

        calls = Counter(site for site, _ in seen)
        return {
            site: tensor
            for site, tensor in seen
            if calls[site] == 1
            and isinstance(tensor, Tensor)
            and tensor.is_floating_point()
            and tensor.shape[:-1] in (ids.shape, (ids.numel(),))
        }
