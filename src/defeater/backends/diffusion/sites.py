"""A UNet module's activations as `[position, d]`: where the positions are, and how they are read and edited."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from defeater.backends.diffusion.sampler import Sampler
from defeater.backends.interface import Edit
from defeater.backends.runtime.displacement import displacement
from defeater.backends.runtime.hooks import Stop, Visitor, parse_site, visiting
from defeater.errors import InputError, nearest
from defeater.study.positions import Positions, Region


@dataclass(frozen=True)
class Grid:
    rows: int
    columns: int
    width: int  # d


@dataclass(frozen=True, eq=False)
class Place:
    """Chosen positions of a site, counted step by step and then row by row."""

    site: str
    grid: Grid
    steps: tuple[int, ...]
    rows: range
    columns: range

    def labels(self) -> list[str]:
        return [f"step {s}, row {r}, column {c}" for s in self.steps for r in self.rows for c in self.columns]

    def window(self, activations: Tensor) -> Tensor:
        """A view of the chosen rectangle: `[..., row, column, d]` from `[..., position, d]`."""
        grid = activations.unflatten(-2, (self.grid.rows, self.grid.columns))
        return grid[..., self.rows.start : self.rows.stop, self.columns.start : self.columns.stop, :]


class Steering(NamedTuple):
    """One edit, and the consecutive pictures of a batch that receive it."""

    edit: Edit
    place: Place
    pictures: slice
    items: Tensor


class Sites:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._grids: dict[str, Grid] = {}

    def resolve(self, site: str) -> str:
        path, view = parse_site(site)
        path = re.sub(r"\[(\d+)\]", r".\1", path).removeprefix("unet.")
        paths = [name for name, _ in self._sampler.unet.named_modules() if name]
        if path not in paths:
            raise InputError(
                f"the UNet has no module {path!r}",
                f"{nearest(path, paths)}A site is a path such as mid_block.resnets.0.",
            )
        if view not in ("output", "input", "update"):
            raise InputError(f"a site has no view {view!r}", "Follow the path with :input, :update, or nothing.")
        return path if view == "output" else f"{path}:{view}"

    def grid(self, site: str) -> Grid:
        if site not in self._grids:
            self._grids[site] = self._probe(self.resolve(site))
        return self._grids[site]

    def place(self, site: str, positions: Positions) -> Place:
        if positions in ("all", "every"):
            positions = Region()
        if not isinstance(positions, Region):
            raise InputError(
                "these positions name tokens, which a picture does not have",
                'Give "all", or a region such as { rows = [4, 11], columns = [4, 11], steps = [0] }.',
            )
        grid, last = self.grid(site), self._sampler.steps - 1
        steps = tuple(range(last + 1) if positions.steps is None else sorted(set(positions.steps)))
        if not steps or steps[-1] > last:
            raise InputError(f"there are no steps {list(steps)}", f"Choose one or more steps from 0 to {last}.")
        rows, columns = _span("rows", positions.rows, grid.rows), _span("columns", positions.columns, grid.columns)
        return Place(self.resolve(site), grid, steps, rows, columns)

    def _probe(self, site: str) -> Grid:
        """Watch one UNet call, as far as the end of the module that encloses the site."""
        path, view = parse_site(site)
        seen: dict[str, list[object]] = {"input": [], "output": []}

        def stop(*_: Tensor) -> None:
            raise Stop

        def note(side: str) -> Visitor:
            return lambda given, _: seen[side].append(given)

        unet, parent = self._sampler.unet, path.rpartition(".")[0]
        while isinstance(unet.get_submodule(parent), torch.nn.ModuleList):
            parent = parent.rpartition(".")[0]
        with visiting(unet, [(f"{path}:input", note("input")), (path, note("output")), (parent, stop)]), suppress(Stop):
            self._sampler.rehearse()

        sides = ("input", "output") if view == "update" else (view,)
        if (calls := len(seen["output"])) != 1:
            raise InputError(f"{path!r} runs {calls} times in a step", "Choose a module that runs exactly once.")
        shapes: set[tuple[int, ...]] = {getattr(seen[side][0], "shape", ()) for side in sides}
        if len(shapes) > 1:
            raise InputError(f"{path!r} changes the shape of its input, so it has no update", "Use its output.")
        shape = shapes.pop()
        if not 2 <= len(shape) <= 4 or shape[0] != self._sampler.copies:
            raise InputError(f"{site!r} is not a batch of activations", "Choose another module.")
        if len(shape) == 4:
            return Grid(shape[2], shape[3], shape[1])
        count, (rows, columns) = shape[1] if len(shape) == 3 else 1, self._sampler.grid
        while rows * columns > count:
            rows, columns = -(-rows // 2), -(-columns // 2)
        # Text tokens lie on no grid, and are one row.
        return Grid(rows, columns, shape[-1]) if rows * columns == count else Grid(1, count, shape[-1])


def by_position(activations: Tensor, copies: int) -> Tensor:
    """`[copy, picture, position, d]` from a feature map, a sequence or one vector a picture."""
    if activations.ndim == 4:
        activations = activations.flatten(2).mT
    elif activations.ndim == 2:
        activations = activations[:, None]
    return activations.unflatten(0, (copies, -1))


def reader(place: Place, copies: int, into: list[Tensor]) -> Visitor:
    """Appends `[picture, position, d]` in float32. Under guidance it reads the prompted copy."""

    def visit(seen: Tensor, _: Tensor) -> None:
        into.append(place.window(by_position(seen, copies)[-1]).flatten(1, 2).to(torch.float32, copy=True))

    return visit


def editor(steering: Steering, step: int, copies: int) -> Visitor:
    """Edits both copies under guidance, as a forward hook on the stock pipeline does."""
    edit, place, pictures, items = steering
    count = len(place.rows) * len(place.columns)

    def visit(seen: Tensor, written: Tensor) -> Tensor:
        # The whole grid is read, because a BatchTopK SAE selects among all the positions of one picture.
        here = by_position(seen, copies)[:, pictures].flatten(0, 1)
        slots = here.new_zeros(here.shape[1], 1, dtype=torch.long)
        ranks = torch.arange(count, device=here.device) + place.steps.index(step) * count
        place.window(slots).copy_(ranks.view(len(place.rows), -1, 1))
        change = displacement(edit, here, items.repeat(copies), slots.T.expand(len(here), -1)).expand(here.shape)
        edited = by_position(written, copies).clone()
        # The sum is formed in float32 and rounded once.
        place.window(edited[:, pictures]).add_(place.window(change.unflatten(0, (copies, -1))))
        return (edited.mT if written.ndim == 4 else edited).reshape(written.shape)

    return visit


def first_visit(places: Sequence[Place]) -> tuple[int, frozenset[str]]:
    """The first step at which any of these is read or edited, and the sites in question at that step."""
    step = min(place.steps[0] for place in places)
    return step, frozenset(place.site for place in places if place.steps[0] == step)


def _span(axis: str, ends: tuple[int, int] | None, count: int) -> range:
    first, last = ends or (0, count - 1)
    if not first <= last < count:
        raise InputError(
            f"{axis} {first} to {last} do not lie in this site's grid, which has {count} {axis}",
            f"Give the first and the last of them, from 0 to {count - 1}.",
        )
    return range(first, last + 1)
