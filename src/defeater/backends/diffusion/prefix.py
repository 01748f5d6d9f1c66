"""What happens before the first edit, computed once a picture and replayed for every arm.

Earlier steps are kept as the UNet's predictions; the scheduler runs over them again, which restores its history and
its noise. Within the first edited step, each module that had finished before the site returns its recorded output.
The UNet's own `forward` still does the wiring, so skip connections need no special care.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from defeater.backends.diffusion.sampler import Cell, Sampler
from defeater.backends.runtime.hooks import Stop, parse_site, visiting


class Prefix(NamedTuple):
    """Of one picture. Every tensor starts with the axis of its guidance copies."""

    predictions: list[Tensor]
    outputs: dict[str, list[Any]]  # by module path, call by call


def record(sampler: Sampler, step: int, sites: frozenset[str], cells: Sequence[Cell]) -> list[Prefix]:
    whole, count = Prefix([], {}), sampler.copies * len(cells)

    def keep(path: str, _module: nn.Module, _given: Any, output: Any) -> None:
        if all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in tree_leaves(output)):
            # Copied now, in case the caller goes on to change it in place.
            whole.outputs.setdefault(path, []).append(_once_each(Tensor.clone, output))

    def stop(*_: Tensor) -> None:
        raise Stop

    def around(now: int, call: Callable[[], Tensor]) -> Tensor:
        if now < step:
            whole.predictions.append(call())
            return whole.predictions[-1]
        with ExitStack() as hooks:
            for path in _beside(sampler.unet, {parse_site(site)[0] for site in sites}):
                hooks.enter_context(sampler.unet.get_submodule(path).register_forward_hook(partial(keep, path)))
            hooks.enter_context(visiting(sampler.unet, [(site, stop) for site in sites]))
            return call()

    with suppress(Stop):
        sampler.denoise(cells, around)
    return [_once_each(lambda batch, at=at: batch[at :: len(cells)].clone(), whole) for at in range(len(cells))]


def replay(unet: nn.Module, prefixes: Sequence[Prefix], step: int, call: Callable[[], Tensor]) -> Tensor:
    """The prediction at `step` for pictures with these prefixes, running only what they do not hold."""
    held = len(prefixes[0].predictions)
    if step < held:
        return _join(*(prefix.predictions[step] for prefix in prefixes))
    if step > held:
        return call()

    def stand_in(path: str) -> Callable[..., Any]:
        recorded = zip(*(prefix.outputs[path] for prefix in prefixes), strict=True)
        forward = unet.get_submodule(path).forward

        def recall(*args: Any, **kwargs: Any) -> Any:
            outputs = next(recorded, None)
            return forward(*args, **kwargs) if outputs is None else tree_map(_join, *outputs)

        return recall

    with replacing({unet.get_submodule(path): stand_in(path) for path in prefixes[0].outputs}):
        return call()


@contextmanager
def replacing(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give modules another `forward` for a while. Their hooks still run."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own


def _beside(module: nn.Module, paths: set[str], prefix: str = "") -> Iterator[str]:
    """The largest modules that enclose none of `paths`."""
    for name, child in module.named_children():
        path = prefix + name
        if isinstance(child, nn.ModuleList) or any(other.startswith(f"{path}.") for other in paths):
            yield from _beside(child, paths, f"{path}.")
        else:
            yield path


def _join(*pictures: Tensor) -> Tensor:
    """Copy by copy, as the UNet's batch is laid out. `cat` keeps a channels-last order, which `stack` would lose."""
    copies = len(pictures[0])
    return torch.cat(pictures if copies == 1 else [each[copy, None] for copy in range(copies) for each in pictures])


def _once_each(change: Callable[..., Tensor], nest: Any) -> Any:
    """A block returns its last map twice, as its output and as a skip. One copy serves both."""
    done: dict[int, Tensor] = {}

    def visit(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = change(tensor)
        return done[id(tensor)]

    return tree_map_only(Tensor, visit, nest)
