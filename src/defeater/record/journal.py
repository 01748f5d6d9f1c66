"""The hash chain that lists every recorded file, in the order of events."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import rfc8785

from defeater.errors import ChangedError, InputError
from defeater.record.files import inside, sha256, stage, staged, write

RECORD = "record"
JOURNAL = f"{RECORD}/journal.jsonl"
RESTORE = "Restore it from a copy. A record that has been altered cannot be mended."


@dataclass(frozen=True)
class Entry:
    event: str  # freeze, step, seal, open, finish, stamp or bundle
    name: str
    time: str  # by the local clock, so it proves nothing
    files: dict[str, str | None]  # SHA-256 by path; None removes the path
    previous: str | None

    @property
    def hash(self) -> str:
        return sha256(rfc8785.dumps(asdict(self)))

    def line(self) -> bytes:
        return rfc8785.dumps(asdict(self) | {"hash": self.hash}) + b"\n"


class Journal:
    """An entry and its files appear together or not at all.

    The files are staged, the journal is replaced, and the files are renamed. So a crash leaves staged files, which the
    next writer settles, and any other difference between the journal and the folder is a change.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read()

    @property
    def head(self) -> str | None:
        return self.entries[-1].hash if self.entries else None

    def manifest(self) -> dict[str, str]:
        latest = {path: digest for entry in self.entries for path, digest in entry.files.items()}
        return {path: digest for path, digest in latest.items() if digest}

    def path(self, name: str) -> Path:
        """Where a recorded file is now: still staged, if a crash came just after its entry."""
        path = inside(self.folder, name)
        digest = self.entries[-1].files.get(name) if self.entries else None
        return staged(path) if digest and staged(path).is_file() and sha256(staged(path)) == digest else path

    @contextmanager
    def writing(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        try:
            guard = FileLock(inside(self.folder, f"{RECORD}/.writer")).acquire(blocking=False)
        except Timeout:
            raise InputError(
                "another process is writing to this study", "Wait for it, or stop it.", self.folder
            ) from None
        with guard:
            self._read()
            self._settle()
            yield

    def append(self, event: str, name: str, files: Mapping[str, bytes | Path | None]) -> None:
        def put(path: str) -> str | None:
            content = files[path]
            return None if content is None else sha256(stage(inside(self.folder, path), content))

        with ThreadPoolExecutor(8) as threads:
            digests = dict(zip(files, threads.map(put, files), strict=True))
        entry = Entry(event, name, datetime.now(UTC).isoformat(timespec="seconds"), digests, self.head)
        write(inside(self.folder, JOURNAL), self._content + entry.line())
        self._content += entry.line()
        self.entries.append(entry)
        self._settle()

    def _settle(self) -> None:
        for name, digest in self.entries[-1].files.items() if self.entries else ():
            path = inside(self.folder, name)
            if digest is None:
                path.unlink(missing_ok=True)
            elif (current := self.path(name)) != path:
                current.replace(path)

    def _read(self) -> None:
        path = self.folder / JOURNAL
        self._content = path.read_bytes() if path.is_file() else b""
        self.entries: list[Entry] = []
        for number, line in enumerate(self._content.splitlines(keepends=True), 1):
            try:
                fields = json.loads(line)
                entry = Entry(fields["event"], fields["name"], fields["time"], dict(fields["files"]), self.head)
                intact = entry.line() == line
            except (ValueError, KeyError, TypeError, RecursionError):
                intact = False
            if not intact:
                raise ChangedError("this entry was altered, moved or cut", RESTORE, path, f"line {number}")
            self.entries.append(entry)
