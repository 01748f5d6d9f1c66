"""Work that later calls can reuse, within a fixed amount of memory."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Memo:
    """Forgets what was used longest ago. A value is any nest of tuples, lists and dicts around tensors."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def fetch(self, topic: Hashable, keys: Sequence[K], compute: Callable[[list[K]], Sequence[V]]) -> list[V]:
        """A value for each key. `compute` is called at most once, with those that are missing."""
        found = {key: self._recall((topic, key)) for key in keys if (topic, key) in self._kept}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            for key, value in zip(missing, compute(missing), strict=True):
                found[key] = value
                self._keep((topic, key), value)
        return [found[key] for key in keys]

    def clear(self) -> None:
        self._room += sum(size for _, size in self._kept.values())
        self._kept.clear()

    def give_up(self) -> bool:
        """Keep nothing from now on. False if that was so already."""
        self.clear()
        had_room, self._room = self._room > 0, 0
        return had_room

    def _recall(self, key: Hashable) -> Any:
        self._kept.move_to_end(key)
        return self._kept[key][0]

    def _keep(self, key: Hashable, value: Any) -> None:
        size = sum({id(leaf): leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor)}.values())
        self._kept[key] = value, size
        self._room -= size
        while self._room < 0:
            self._room += self._kept.popitem(last=False)[1][1]


def split_rows(batch: Tensor) -> list[Tensor]:
    """Copies, because a view would keep its whole batch alive."""
    return [row.clone() for row in batch]
