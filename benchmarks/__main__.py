"""Every benchmark that suits the device, each in a process of its own: `python -m benchmarks [--device cuda]`."""

from collections.abc import Iterator

from benchmarks.harness import Comparison, main, results
from benchmarks.processes import in_new_process

ON_CPU = "sweep", "sampling", "study", "training", "dictionaries", "audit", "chord", "commands"
ON_GPU = "sweep", "sampling", "study", "training", "mouth"


def run(device: str, quick: bool) -> Iterator[Comparison]:
    for name in ON_CPU if device == "cpu" else ON_GPU:
        yield from in_new_process(results, name, device, quick)


if __name__ == "__main__":
    main(run)
