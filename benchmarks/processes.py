"""Timing work in a process of its own, so that start-up counts and the peak memory is that work's."""

import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

_VERDICTS = 0, 10, 11, 12, 13


def python(*arguments: object) -> tuple[float, float]:
    """Seconds and peak GB."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in _VERDICTS:
        raise RuntimeError(f"{arguments} exited with {code}")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def command(*arguments: object) -> tuple[float, float]:
    return python("-m", "defeater", *arguments)


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()
