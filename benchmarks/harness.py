"""What every benchmark shares: a stopwatch, a result, and a way to print it."""

import argparse
import platform
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path


@dataclass(frozen=True)
class Comparison:
    job: str
    seconds: float
    peers: dict[str, float] = field(default_factory=dict)  # seconds for the same work, each at its best setting
    difference: float | None = None  # the largest gap between our results and a peer's
    goal: str = ""
    note: str = ""

    def row(self) -> str:
        peers = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in self.peers.items())
        ratio = f"{min(self.peers.values()) / self.seconds:.1f}x" if self.peers else ""
        difference = "" if self.difference is None else f"{self.difference:.1e}"
        return f"| {self.job} | {self.seconds:.3g} s | {peers} | {ratio} | {self.goal} | {difference} | {self.note} |"


def stopwatch(work: Callable[[], object], device: str = "cpu", repeats: int = 1):
    """The best time of `repeats` calls, and the last call's result. Warm-up is the caller's choice."""

    def now() -> float:
        if device.startswith("cuda"):
            import torch

            torch.cuda.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(repeats):
        start = now()
        result = work()
        times.append(now() - start)
    return min(times), result


def hardware(device: str) -> str:
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return f"{len(names)} cores of {names[0].split(': ')[1]}" if names else platform.processor()


def results(benchmark: str, device: str, quick: bool) -> list[Comparison]:
    return list(import_module(f"benchmarks.{benchmark}").run(device, quick))


def main(run: Callable[[str, bool], Iterable[Comparison]]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="small inputs only")
    options = parser.parse_args()
    print(f"{hardware(options.device)}\n\n| job | ours | peers | ratio | goal | difference | note |\n{'|---' * 7}|")
    for comparison in run(options.device, options.quick):
        print(comparison.row(), flush=True)
