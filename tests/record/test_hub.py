"""Pins of hub models, with the real hub, a private cache, and a hub that is down."""

import hashlib
import shutil
import socket

import pytest
from huggingface_hub import constants

from defeater.backends.runtime.files import transformers_files
from defeater.errors import ChangedError, InputError
from defeater.record import hub
from defeater.record.pins import pin

GPT2 = "openai-community/gpt2"


def only_config(offered):
    return ["config.json"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def unplug(monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionRefusedError

    def cut():
        from huggingface_hub import close_session

        close_session()
        monkeypatch.setattr(socket.socket, "connect", refuse)

    return cut


def test_the_lock_holds_sha256_even_where_the_hub_lists_a_git_id():
    pinned = pin(GPT2, hub.locate(GPT2, transformers_files))

    assert pinned.files["config.json"].startswith("0daed774")
    assert hub.published_hash(GPT2, pinned.commit, "config.json").startswith("10c66461")
    assert pinned.files["model.safetensors"] == hub.published_hash(GPT2, pinned.commit, "model.safetensors")


@pytest.mark.parametrize("online", [True, False])
def test_a_corrupted_cache_is_not_pinned(cache, unplug, online):
    config = hub.locate(GPT2, only_config).folder / "config.json"
    config.write_bytes(config.read_bytes().replace(b"12", b"13"))
    if not online:
        unplug()

    with pytest.raises(ChangedError, match="not the file that the hub publishes"):
        pin(GPT2, hub.locate(GPT2, only_config))


def test_a_warm_cache_serves_while_the_hub_is_down(cache, unplug, tmp_path):
    online = pin(GPT2, hub.locate(GPT2, only_config))
    unplug()

    assert pin(GPT2, hub.locate(GPT2, only_config)) == online
    shutil.rmtree(cache / "models--openai-community--gpt2" / "refs")  # a cache filled at the pinned commit alone
    content = (online.fetch(tmp_path) / "config.json").read_bytes()
    assert hashlib.sha256(content).hexdigest() == online.files["config.json"]


def test_a_cold_cache_and_no_network_is_said_plainly(cache, unplug):
    unplug()

    with pytest.raises(InputError, match="Connect to the network"):
        hub.locate(GPT2, only_config)


def test_a_repository_that_does_not_exist_is_said_plainly(monkeypatch):
    class NotFound(OSError):
        response = type("Response", (), {"status_code": 404})

    def model_info(*arguments, **options):
        raise NotFound

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", model_info)

    with pytest.raises(InputError, match="Check the spelling"):
        hub.locate("nobody/nothing", only_config)
