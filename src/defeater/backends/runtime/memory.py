"""The memory that is free, and the most that this process has held."""

import sys

import psutil
import torch


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    held = torch.cuda.memory_stats_as_nested_dict(device)  # once: `memory_reserved` and its like each flatten it all
    cached = held["reserved_bytes"]["all"]["current"] - held["allocated_bytes"]["all"]["current"] if held else 0
    return torch.cuda.mem_get_info(device)[0] + cached


def peak_bytes() -> dict[str, int]:
    """By device, the host first."""
    if sys.platform == "win32":
        host = psutil.Process().memory_info().peak_wset
    else:
        import resource

        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return {"host": host} | {f"cuda:{gpu}": peak for gpu in gpus if (peak := torch.cuda.max_memory_reserved(gpu))}
