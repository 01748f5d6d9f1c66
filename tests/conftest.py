from pathlib import Path

import pytest

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def outside_data():
    """Other libraries' files and outputs, which are not ours to ship."""
    if not DATA.is_dir():
        pytest.skip("the outside data is absent")
    return DATA
