"""Finding the files that a hub id or a local path names."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from defeater.errors import InputError

# Given every file on offer, as relative POSIX paths, returns those needed. Raises InputError if they are not there.
Chooser = Callable[[Sequence[str]], list[str]]

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Located:
    folder: Path
    files: list[str]
    commit: str | None = None  # None for a local source
    online: bool = False  # whether the hub answered, or the cache stood in


def locate(source: str, choose: Chooser, revision: str | None = None, base: Path = Path()) -> Located:
    """A local copy of just the chosen files. A path, relative to `base`, wins over a hub id."""
    path = base / Path(source).expanduser()
    if path.is_file():
        return Located(path.parent, choose([path.name]))
    if path.is_dir():
        return Located(path, choose(listing(path)))
    if not _HUB_ID.fullmatch(source):
        raise InputError(f"there is no file or folder {source!r}", "Correct the path, or give a hub id as owner/name.")

    from huggingface_hub import HfApi

    try:
        with _hub_errors(source):
            info = HfApi().model_info(source, revision=revision, timeout=20)
    except HubUnreachableError:
        if (folder := cached(source, revision)) is None:
            raise
        return Located(folder, choose(listing(folder)), folder.name)
    assert info.sha
    files = choose([sibling.rfilename for sibling in info.siblings or []])
    return Located(download(source, info.sha, files, revision or "main"), files, info.sha, online=True)


def download(source: str, commit: str, files: Sequence[str], name: str | None = None) -> Path:
    """The folder that holds `files` at `commit`. The network is touched only for those not yet cached."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(source):
        paths = [Path(hf_hub_download(source, file, revision=commit)) for file in files]
        if name and not _COMMIT.fullmatch(name):
            # Fetching by name teaches the cache which commit the name means, for the day the hub is down.
            hf_hub_download(source, files[0], revision=name)
    return paths[0].parents[len(PurePosixPath(files[0]).parts) - 1]


def published_hash(source: str, commit: str, file: str) -> str:
    """The SHA-256 of a large file, or the git blob id (SHA-1) of a small one."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with _hub_errors(source):
        return get_hf_file_metadata(hf_hub_url(source, file, revision=commit)).etag or ""


def cached(source: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{source.replace('/', '--')}"
    name = repository / "refs" / (revision or "main")
    folder = repository / "snapshots" / (name.read_text() if name.is_file() else revision or "main")
    return folder if folder.is_dir() else None


def listing(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))


class HubUnreachableError(InputError):
    pass


@contextmanager
def _hub_errors(source: str) -> Iterator[None]:
    from huggingface_hub.errors import HFValidationError

    try:
        yield
    except Exception as error:  # the hub client passes on whatever its HTTP library raises
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (400, 401, 403, 404) or isinstance(error, HFValidationError):
            raise InputError(
                f"{source!r} is neither a local path nor a hub repository and revision that you can read",
                "Check the spelling and the revision. For a gated or private repository, run `hf auth login`.",
            ) from error
        raise HubUnreachableError(
            f"{source!r} is not a local path, is not cached, and could not be fetched from the hub ({error})",
            "Connect to the network and try again, or name a local folder that holds it.",
        ) from error
