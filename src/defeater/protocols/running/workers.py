"""Spreading jobs over local devices or a Ray cluster. Each worker loads the model once, from files that it checks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property
from queue import SimpleQueue
from typing import Any

from defeater.errors import InputError, missing_extra
from defeater.progress import log
from defeater.protocols.running.bench import Bench
from defeater.protocols.running.jobs import Done, Job, Measurer

Worker = Callable[[Job], Done]

_TRIES = 3  # a job that kills this many workers would kill any


class Workers:
    """`where` is "gpus", a list of devices such as "cuda:0,cuda:1", "ray", or a Ray cluster's address."""

    def __init__(self, bench: Bench, where: str, closing: ExitStack) -> None:
        start = _on_devices if where == "gpus" or where.startswith(("cpu", "cuda")) else _on_ray
        workers = start(bench, where, closing)
        self._count = len(workers)
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self._count)
        closing.callback(self._threads.shutdown, wait=False, cancel_futures=True)

    def map(self, jobs: Iterable[Job]) -> Iterator[Done]:
        """In order, and only a little ahead of the caller, so that memory does not grow with the jobs."""
        pending: deque[Future[Done]] = deque()
        for job in jobs:
            pending.append(self._threads.submit(self._do, job))
            if len(pending) > 2 * self._count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _do(self, job: Job) -> Done:
        for _ in range(_TRIES):
            worker = self._idle.get()
            try:
                return worker(job)
            except _Died:
                log.warning("A worker died. Its batch is being measured again.")
            finally:
                self._idle.put(worker)
        raise InputError(f"a worker died {_TRIES} times on one batch", "Give the workers more memory, and run again.")


class _Died(Exception):
    pass


def _portable(bench: Bench, device: str | None) -> Bench:
    equipment = replace(bench.equipment, device=device, model=None)
    return replace(bench, base=bench.base.resolve(), folders={}, equipment=equipment)


@dataclass
class _Remote:
    """Lives in the worker. It trusts the pins and not the driver's copy of the files."""

    bench: Bench

    @cached_property
    def _measurer(self) -> Measurer:
        bench = self.bench
        return Measurer(Bench.pinned(bench.study, bench.base, bench.pins, bench.equipment).backend)

    def measure(self, job: Job) -> Done:
        return self._measurer(job)


_resident: list[_Remote] = []


def _move_in(remote: _Remote) -> None:
    _resident.append(remote)


def _measure_here(job: Job) -> Done:
    return _resident[0].measure(job)


class _Process:
    def __init__(self, remote: _Remote) -> None:
        self._remote = remote
        self._start()

    def _start(self) -> None:
        # Unlike multiprocessing, loky neither runs the user's script again nor balks at their scoring function.
        from loky import ProcessPoolExecutor

        self._process = ProcessPoolExecutor(1, initializer=_move_in, initargs=(self._remote,))

    def __call__(self, job: Job) -> Done:
        from loky import BrokenProcessPool

        try:
            done: Done = self._process.submit(_measure_here, job).result()
        except BrokenProcessPool:
            self._start()
            raise _Died from None
        return done

    def stop(self) -> None:
        self._process.shutdown(kill_workers=True)


def _on_devices(bench: Bench, where: str, closing: ExitStack) -> list[Worker]:
    from defeater.backends.runtime.devices import choose_device, gpus

    devices = [str(choose_device(name.strip())) for name in (gpus() if where == "gpus" else where.split(","))]
    if not devices:
        raise InputError("there is no GPU here", "Leave the option out.", field="--workers")
    # This process needs the model for the steps between measurements anyway, so it is the first worker.
    bench.equipment = replace(bench.equipment, device=devices[0])
    processes = [_Process(_Remote(_portable(bench, device))) for device in devices[1:]]
    for process in processes:
        closing.callback(process.stop)
    here = cache(lambda: Measurer(bench.backend))
    return [lambda job: here()(job), *processes]


def _on_ray(bench: Bench, where: str, closing: ExitStack) -> list[Worker]:
    try:
        import ray
    except ImportError:
        raise missing_extra("ray", "a Ray cluster") from None

    if not ray.is_initialized():
        try:
            ray.init("auto" if where == "ray" else where, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            fix = 'Start one with `ray start --head`, or give its address, "gpus", or a list such as "cuda:0,cuda:1".'
            raise InputError(f"no Ray cluster answers at {where!r}", fix, field="--workers") from error
        closing.callback(ray.shutdown)

    def worker(**needs: float) -> Worker:
        actor: Any = ray.remote(_Remote).options(max_restarts=-1, **needs).remote(_portable(bench, None))
        closing.callback(ray.kill, actor)

        def measure(job: Job) -> Done:
            try:
                done: Done = ray.get(actor.measure.options(max_task_retries=_TRIES).remote(job))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayActorError:
                raise _Died from None
            return done

        return measure

    # One worker for each GPU or, in a cluster without any, for each node.
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus := int(sum(node.get("GPU", 0) for node in nodes)):
        return [worker(num_gpus=1) for _ in range(gpus)]
    if cores := sorted((node["CPU"] for node in nodes if node.get("CPU")), reverse=True):
        return [worker(num_cpus=count) for count in cores]
    raise InputError("the Ray cluster offers no CPU and no GPU", "Add a worker node.", field="--workers")
