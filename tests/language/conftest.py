from functools import cache

import by_hand
import pytest
import tiny

from defeater import LanguageModel


@pytest.fixture(scope="session", params=by_hand.DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def build(device):
    """A new engine around a tiny model of an architecture."""
    model = cache(lambda architecture: tiny.model(architecture).to(device))
    return lambda architecture="gpt2", **settings: LanguageModel(model(architecture), tiny.tokenizer(), **settings)


@pytest.fixture
def lm(build):
    return build()


@pytest.fixture(params=["split", "plain"])
def on_path(request, monkeypatch):
    """Runs a test on each path. It fails if the fast one stood down, which would hide its faults."""
    from defeater.backends.language import proof

    def refuse(*_):
        raise ValueError("switched off")

    if request.param == "plain":
        monkeypatch.setattr(proof, "SplitPath", refuse)
    else:
        monkeypatch.setattr(proof.Referee, "_stand_down", lambda _, difference, note: pytest.fail(note))
    return request.param
