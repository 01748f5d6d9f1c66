"""Reading and changing what a module takes or returns, whatever its signature."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

# Given what the site reads and the tensor that it writes to, returns that tensor's replacement, or None to leave it.
Visitor = Callable[[Tensor, Tensor], Tensor | None]


class Stop(Exception):
    """Raised from a hook to end a forward pass that has given all that is wanted."""


def parse_site(site: str) -> tuple[str, str]:
    """The module path, and the view: "output", "input" or "update"."""
    path, _, view = site.partition(":")
    return path, view or "output"


def main_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def with_main_output(output: Any, tensor: Tensor) -> Any:
    return type(output)((tensor, *output[1:])) if isinstance(output, tuple | list) else tensor


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


@contextmanager
def visiting(model: nn.Module, visits: Sequence[tuple[str, Visitor]]) -> Iterator[None]:
    """Call each visitor at its site, those of one site in the order given. The hooks go whatever happens."""
    with ExitStack() as hooks:
        for site, visitor in visits:
            path, view = parse_site(site)
            module = model.get_submodule(path)
            if view == "input":
                hooks.enter_context(module.register_forward_pre_hook(_before(visitor), with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_hook(_after(visitor, view), with_kwargs=True))
        yield


def _before(visitor: Visitor) -> Callable[..., Any]:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = main_input(args, kwargs)
        if (changed := visitor(given, given)) is None:
            return None
        return ((changed, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": changed})

    return hook


def _after(visitor: Visitor, view: str) -> Callable[..., Any]:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        result = main_output(output)
        seen = result.float() - main_input(args, kwargs).to(result.device).float() if view == "update" else result
        changed = visitor(seen, result)
        return None if changed is None else with_main_output(output, changed)

    return hook


def twin(model: M) -> M:
    """A copy in evaluation mode that shares the model's weights, to hook and rearrange without touching the model."""
    shared = [
        part
        for module in model.modules()
        for part in (
            module._parameters,
            module._buffers,
            getattr(module, "_hf_hook", None),
            *module._forward_pre_hooks.values(),
            *module._forward_hooks.values(),
        )
        if part is not None
    ]
    return copy.deepcopy(model, {id(part): part for part in (*shared, *model.parameters(), *model.buffers())}).eval()
