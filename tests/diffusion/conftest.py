import pytest
import tiny_pipelines as tiny

from defeater.backends.diffusion import open_backend
from defeater.backends.interface import Resources
from defeater.study.diffusion import DiffusionSpec


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    tiny.stable_diffusion().save_pretrained(root / "sd")
    tiny.sdxl().save_pretrained(root / "sdxl")
    return {
        "sd": root / "sd",
        "sdxl": root / "sdxl",
        "half": tiny.save_half(tiny.sdxl(), root / "half"),
        "ddpm": tiny.save_flat(tiny.ddpm(), root / "ddpm"),
        "clip": tiny.save_clip(root / "clip"),
        "classifier": tiny.save_classifier(root / "classifier"),
    }


@pytest.fixture(scope="session")
def opened(folders):
    def open_one(source, steps=1, pipeline=None, **keys):
        return open_backend(DiffusionSpec(source=source, steps=steps, **keys), Resources(folders, "cpu", pipeline))

    return open_one
