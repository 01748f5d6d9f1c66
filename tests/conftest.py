import shutil
from pathlib import Path

import pytest

import defeater

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def outside_data():
    """Other libraries' files and outputs, which are not ours to ship."""
    if not DATA.is_dir():
        pytest.skip("the outside data is absent")
    return DATA


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    import studies

    return studies.save_weights(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="session")
def _finished(weights, tmp_path_factory):
    import studies

    folder = studies.write(tmp_path_factory.mktemp("finished"), weights)
    defeater.freeze(folder)
    defeater.run(folder)
    return folder


@pytest.fixture
def finished(_finished, tmp_path):
    """A copy of a steering study that has been run, for one test to damage."""
    return shutil.copytree(_finished, tmp_path / "study")
