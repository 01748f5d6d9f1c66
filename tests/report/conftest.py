from functools import cache

import pytest

import defeater


@pytest.fixture(scope="session")
def report_of(weights, tmp_path_factory):
    """Given one of the builders in `reported`, its study's report. Each study is run once."""
    return cache(lambda build: defeater.report(build(tmp_path_factory.mktemp(build.__name__), weights)))
