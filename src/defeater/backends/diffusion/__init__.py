"""UNet pipelines from diffusers: SDXL, Stable Diffusion and unconditional ones."""

from collections.abc import Sequence
from importlib.util import find_spec

from defeater.backends.diffusion.layout import pipeline_files
from defeater.backends.interface import Backend, Resources
from defeater.backends.runtime.files import transformers_files
from defeater.errors import InputError, missing_extra
from defeater.study.diffusion import DiffusionSpec, ImageMetric


def model_files(spec: DiffusionSpec, offered: Sequence[str]) -> list[str]:
    _need_extra()  # now, before gigabytes are downloaded
    return pipeline_files(offered, spec.variant)


def scorer_files(metric: ImageMetric, offered: Sequence[str]) -> list[str]:
    files = transformers_files(offered)
    if not {"preprocessor_config.json", "processor_config.json"} & set(files):
        raise InputError(
            "it has no preprocessor_config.json, which says how the scorer reads a picture",
            "Name a CLIP model or an image classifier that was saved with its image processor.",
        )
    return files


def open_backend(spec: DiffusionSpec, resources: Resources) -> Backend:
    _need_extra()
    from defeater.backends.diffusion.model import DiffusionModel

    return DiffusionModel(spec, resources)


def _need_extra() -> None:
    if not find_spec("diffusers"):
        raise missing_extra("diffusion", "a study of a diffusion model")
