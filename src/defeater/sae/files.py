"""Which files of a folder or a repository make up one SAE."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from defeater.errors import InputError, nearest

# By the name of the weight file, where its settings lie. Any other .pt or .pth file must speak for itself.
_CONFIGS = {
    "sae_weights.safetensors": ("cfg.json",),
    "sae.safetensors": ("cfg.json", "../config.json"),
    "ae.pt": ("config.json",),
    "params.npz": (),
    "params.safetensors": ("config.json",),
    "final.safetensors": ("../hyperparams.json",),
    "state_dict.pth": ("config.json",),
}
_BARE = (".pt", ".pth")
_SHOWN = 5


def sae_files(offered: Sequence[str], subfolder: str | None = None) -> list[str]:
    """One SAE's weight file, and those of its settings files that are on offer."""
    weights = weight_file(offered, subfolder)
    return [weights, *(name for name in config_files(weights) if name in offered)]


def weight_file(offered: Sequence[str], subfolder: str | None = None) -> str:
    within = PurePosixPath(subfolder or "")
    paths = [path for path in map(PurePosixPath, offered) if path.is_relative_to(within)]
    found = [path for path in paths if path.name in _CONFIGS] or [path for path in paths if path.suffix in _BARE]
    found = [path for path in found if within in (path, path.parent)] or found
    if len(found) == 1:
        return str(found[0])
    if found:
        choices = [str(path.parent if path.name in _CONFIGS else path) for path in found[:_SHOWN]]
        raise InputError(
            f"it holds {len(found)} SAEs", f"Name one with `subfolder`, such as {', '.join(map(repr, choices))}."
        )
    if subfolder and not paths:
        folders = {str(PurePosixPath(name).parent) for name in offered}
        raise InputError(f"it has no subfolder {subfolder!r}", f"{nearest(subfolder, folders)}Correct `subfolder`.")
    raise InputError(
        "it holds no SAE in a known format",
        f"Name a folder with one of {', '.join(_CONFIGS)}, or a .pt file; docs/saes.md lists the formats.",
    )


def config_files(weights: str) -> list[str]:
    """The paths at which the settings of this weight file would lie: its own first."""
    path = PurePosixPath(weights)
    return [
        str(path.parent.parent / name[3:] if name.startswith("../") else path.parent / name)
        for name in _CONFIGS.get(path.name, ())
    ]
