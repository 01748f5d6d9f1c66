"""Batches sized to the memory at hand."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from defeater.backends.runtime.memory import free_bytes
from defeater.errors import InputError

T = TypeVar("T")


class TooLargeError(InputError):
    """Not even a batch of one fits. An enclosing `in_batches` takes it as its cue to halve."""


def fitting(device: torch.device, bytes_each: float, most: int) -> int:
    """How many things of this size fit in half the free memory: from 1 up to `most`, past which nothing is gained."""
    return max(1, min(most, int(free_bytes(device) / 2 / bytes_each)))


def in_batches(costs: Sequence[int], limit: int, work: Callable[[slice], T]) -> Iterator[T]:
    """`work` on consecutive slices whose costs sum to about `limit` at most. Running out of memory halves the limit.

    `work` is repeated on a smaller slice after a failure, so it must be safe to repeat.
    """
    start, left = 0, sum(costs)
    while start < len(costs):
        # Even shares, so that the last batch is not a sliver.
        share = left / max(1, -(-left // limit))
        stop, cost = start + 1, costs[start]
        while stop < len(costs) and cost < share and cost + costs[stop] <= limit:
            stop, cost = stop + 1, cost + costs[stop]
        try:
            result = work(slice(start, stop))
        except (RuntimeError, MemoryError, TooLargeError) as error:
            if not is_out_of_memory(error):
                raise
            if stop - start == 1:
                raise TooLargeError(
                    "a single item does not fit in the memory that is free",
                    'Free some memory, shorten the item, use a 16-bit dtype, or spread the model with device "auto".',
                ) from None
        else:
            yield result
            start, left = stop, left - cost
            continue
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()
        limit = max(1, cost // 2)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a bare RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError | TooLargeError) or "allocate memory" in str(error)
