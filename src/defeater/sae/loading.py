"""Reading any library's SAE into a `Dictionary`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from defeater.errors import InputError, blaming
from defeater.record.hub import locate
from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.files import config_files, sae_files, weight_file
from defeater.sae.formats import dictionary_learning, gemma_scope, goodfire, llama_scope, openai, saelens, sparsify
from defeater.sae.formats.stored import Stored, not_built, read_config, read_state

Reader = Callable[[Stored], Dictionary]

# A weight file's name, and its reader. These cannot be understood without their settings.
_CONFIGURED: dict[str, Reader] = {
    "sae_weights.safetensors": saelens.read,
    "sae.safetensors": sparsify.read,
    "ae.pt": dictionary_learning.read,
    "final.safetensors": llama_scope.read,
    "state_dict.pth": openai.read_sdxl_unbox,
}
_NAMED: dict[str, Reader] = {"params.npz": gemma_scope.read, "params.safetensors": gemma_scope.read}
# For a bare state dict, an entry that only one format has.
_MARKS: dict[str, Reader] = {"pre_bias": openai.read, "encoder_linear.weight": goodfire.read_llama}
_GOODFIRE_SDXL = {"encoder.weight", "encoder.bias", "decoder.weight", "decoder.bias"}


def load_sae(
    source: str | os.PathLike[str], *, subfolder: str | None = None, revision: str | None = None, k: int | None = None
) -> Dictionary:
    """An SAE from a folder, a file or a hub id. `k` is for formats that store none.

    It computes what the library that wrote it computes. If `conventions.centred`, that library fed it centred
    activations: call `for_model()` to feed it a Hugging Face model's own.
    """
    source = os.fspath(source)
    with blaming(source):
        if (path := Path(source).expanduser()).is_file():
            # A weight file named alone brings the settings that lie beside or above it.
            folder, weights = path.absolute().parent.parent, f"{path.absolute().parent.name}/{path.name}"
            files = [weights, *(name for name in config_files(weights) if (folder / name).is_file())]
            return _read(folder, files, str(folder), k)
        located = locate(source, partial(sae_files, subfolder=subfolder), revision)
        return _read(located.folder, located.files, source, k)


def read_sae(folder: Path, files: Sequence[str], *, source: str, k: int | None = None) -> Dictionary:
    """The SAE in `files`, which `sae_files` chose, ready for a model's own activations."""
    with blaming(source):
        return _read(folder, files, source, k).for_model()


def _read(folder: Path, files: Sequence[str], source: str, k: int | None) -> Dictionary:
    weights = weight_file(files)
    path, wanted = folder / weights, config_files(weights)
    # Only chosen files are opened, so that nothing outside a study's pins can change what its SAE computes.
    configs = [read_config(folder / name) if name in files else {} for name in wanted] + [{}, {}]
    if path.name in _CONFIGURED and wanted[0] not in files:
        raise InputError(
            f"{path.name} cannot be read without {Path(wanted[0]).name}", "Name the folder that holds them both."
        )
    # A hub id says more than its cache folder's name, and a local folder's name more than ".".
    named = path.absolute() if Path(source).name in ("", weights) else Path(source) / weights
    stored = Stored(read_state(path), configs[0], configs[1], named.as_posix(), _folder_name(named), k)
    try:
        sae = _reader(path.name, stored)(stored)
        conventions = TypeAdapter(Conventions).validate_python(asdict(sae.conventions))
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"its settings and tensors do not fit its format ({type(error).__name__}: {error})",
            "Download or save the SAE again.",
        ) from error
    if k is not None and k != conventions.k:
        raise InputError(f"this SAE's files fix how it selects latents, so k = {k} cannot apply", "Leave `k` out.")
    tensors: dict = {name: tensor.float().contiguous() for name, tensor in sae.tensors().items()}
    return _checked(replace(sae, conventions=conventions, **tensors))


def _folder_name(weights: Path) -> str:
    """The folder's name, passing over the level that sparsify adds for each of several seeds."""
    return weights.parent.parent.name if weights.parent.name.startswith("seed") else weights.parent.name


def _reader(name: str, stored: Stored) -> Reader:
    if reader := _CONFIGURED.get(name) or _NAMED.get(name):
        return reader
    if stored.state.keys() == _GOODFIRE_SDXL:
        return goodfire.read_sdxl
    for mark, reader in _MARKS.items():
        if mark in stored.state:
            return reader
    raise not_built(f"a state dict of unknown layout ({', '.join(map(str, list(stored.state)[:8]))})")


def _checked(sae: Dictionary) -> Dictionary:
    fix = "Download or save the SAE again."
    if sae.directions.ndim != 2 or not sae.directions.numel():
        raise InputError(f"its decoder has shape {tuple(sae.directions.shape)}, and is no matrix", fix)
    shapes = {"encoder": (sae.width, sae.d_in), "directions": (sae.width, sae.d_in), "decoder_bias": (sae.d_in,)}
    for name, tensor in sae.tensors().items():
        if tensor.shape != (shape := shapes.get(name, (sae.width,))):
            raise InputError(f"its {name} has shape {tuple(tensor.shape)}, where its decoder implies {shape}", fix)
        # The extremes show any NaN or infinity, without a mask the size of the tensor.
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise InputError(f"its {name} holds values that are not finite", fix)
    activation, k = sae.conventions.activation, sae.conventions.k
    if activation in ("topk", "batchtopk", "groupmax") and not 1 <= (k or 0) <= sae.width:
        raise InputError(f"k is {k}, but must be from 1 to its width, {sae.width}", "Correct k.")
    if activation == "groupmax" and k and sae.width % k:
        raise InputError(f"its {sae.width} latents cannot be cut into {k} equal groups", fix)
    return sae
