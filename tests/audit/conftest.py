import planted_study
import pytest


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return planted_study.save_weights(tmp_path_factory.mktemp("weights"))
