"""Weights, pinned by commit and by the hash of every file."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from defeater.errors import ChangedError
from defeater.record import hub
from defeater.record.files import sha256
from defeater.study.section import Section

_RESTORE = "Restore the files that were frozen."


class Pin(Section):
    source: str
    commit: str | None  # None for a local source
    files: dict[str, str]  # SHA-256 by path

    def nearby(self, base: Path) -> Path | None:
        """The folder of a copy on this machine, found without the network."""
        if self.commit:
            return hub.cached(self.source, self.commit)
        path = base / Path(self.source).expanduser()
        return path.parent if path.is_file() else path if path.is_dir() else None

    def fetch(self, base: Path) -> Path:
        """The folder of a copy, downloaded if need be, and not yet checked."""
        if self.commit:
            return hub.download(self.source, self.commit, list(self.files))
        if (folder := self.nearby(base)) is None:
            raise ChangedError("it is missing", _RESTORE, self.source)
        return folder

    def refuse_changed(self, folder: Path, partial: bool = False) -> bool:
        """Whether every file is there. Only a `partial` copy may lack some, and none may differ."""
        found = _hashes(folder, [name for name in self.files if (folder / name).is_file()])
        faults = [f"{name} has changed" for name, digest in found.items() if digest != self.files[name]]
        faults += [f"{name} is missing" for name in self.files if name not in found and not partial]
        if faults:
            raise ChangedError(f"since the freeze, {', '.join(faults)}", _RESTORE, self.source)
        return len(found) == len(self.files)


def pin(source: str, located: hub.Located) -> Pin:
    hashes = _hashes(located.folder, located.files)

    def check(name: str) -> None:
        assert located.commit
        path = located.folder / name
        # The cache names each file by the hash that the hub gave for it, which serves when the hub is down.
        published = hub.published_hash(source, located.commit, name) if located.online else path.resolve().name
        if published != hashes[name] and published != _git_blob_id(path):
            raise ChangedError(
                f"the cached {name} is not the file that the hub publishes at commit {located.commit}",
                f"Fetch it again: hf download {source} {name} --revision {located.commit} --force-download",
                source,
            )

    if located.commit:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(check, located.files))
    return Pin(source=source, commit=located.commit, files=hashes)


def _hashes(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(sha256, [folder / name for name in names]), strict=True))


def _git_blob_id(path: Path) -> str:
    """What the hub publishes for a small file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % path.stat().st_size)).hexdigest()
