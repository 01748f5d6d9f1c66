"""Crashes, interrupts, full disks and rival processes lose nothing."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest
from studies import cli, snapshot, write

import defeater
from defeater.record.journal import JOURNAL
from defeater.record.record import Record


def measurements(folder):
    return {name: content for name, content in snapshot(folder).items() if name.endswith(".safetensors")}


def failing(monkeypatch, owner, name, call, error):
    """Make the `call`-th use of a function raise."""
    real, calls = getattr(owner, name), count()

    def faulty(*arguments):
        if next(calls) == call:
            raise error
        return real(*arguments)

    monkeypatch.setattr(owner, name, faulty)


@pytest.mark.parametrize(
    ("owner", "name", "error", "code"),
    [(Path, "replace", KeyboardInterrupt(), 130), (os, "fsync", OSError(errno.ENOSPC, "No space left on device"), 2)],
    ids=["interrupt", "full disk"],
)
def test_a_run_stopped_at_every_write_in_turn_ends_as_the_unbroken_one(
    tmp_path, weights, finished, monkeypatch, owner, name, error, code
):
    folder = write(tmp_path / "broken", weights)
    defeater.freeze(folder)
    for attempt in count():
        with monkeypatch.context() as patch:
            failing(patch, owner, name, attempt % 5, error)
            ran = cli("run", folder)
        if ran.code == 0:
            break
        assert ran.code == code and cli("verify", folder).code in (4, 0)

    assert attempt > 10
    assert measurements(folder) == measurements(finished) and cli("verify", folder).code == 0


@pytest.mark.parametrize("call", range(5))
def test_an_interrupted_freeze_can_be_repeated(tmp_path, weights, monkeypatch, call):
    write(tmp_path, weights)
    with monkeypatch.context() as patch:
        failing(patch, Path, "replace", call, KeyboardInterrupt())
        assert cli("freeze", tmp_path).code == 130

    assert cli("freeze", tmp_path).code == 0 and (tmp_path / "study.lock").is_file()
    assert cli("verify", tmp_path).code == 4


def test_a_killed_run_resumes_and_shuts_out_a_rival_while_it_lives(tmp_path, weights, finished):
    folder = write(tmp_path / "killed", weights)
    defeater.freeze(folder)
    with subprocess.Popen([sys.executable, "-m", "defeater", "run", folder]) as process:
        while process.poll() is None and b"calibration.0" not in (folder / JOURNAL).read_bytes():
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        rival = cli("run", folder)
        process.kill()
    kept = (folder / JOURNAL).read_bytes()

    assert rival.code == 2 and "another process" in rival.err
    assert cli("verify", folder).code == 4
    assert defeater.run(folder).outcome == "PASS"
    assert (folder / JOURNAL).read_bytes().startswith(kept)
    assert Record(folder).read("test-1.0")["score"] == pytest.approx(
        Record(finished).read("test-1.0")["score"], abs=1e-4
    )


def test_links_in_a_study_cannot_make_a_run_write_elsewhere(tmp_path, weights):
    folder, outside = write(tmp_path / "study", weights), tmp_path / "outside"
    defeater.freeze(folder)
    shutil.move(folder / "record" / "1", outside)
    (folder / "record" / "1").symlink_to(outside)
    before = snapshot(outside)

    assert cli("run", folder).code == 2 and snapshot(outside) == before


def test_a_planted_link_is_replaced_and_not_followed(tmp_path, weights):
    folder, victim = write(tmp_path / "study", weights), tmp_path / "victim"
    victim.write_text("mine")
    defeater.freeze(folder)
    for name in ".receipt.json.staged", "record/1/.load.json.staged", "record/.journal.jsonl.staged":
        (folder / name).symlink_to(victim)

    assert cli("run", folder).code == 0 and victim.read_text() == "mine"


@pytest.mark.parametrize("command", [["--help"], ["verify", "{study}"], ["export", "{study}"], ["judge", "{table}"]])
def test_light_commands_need_neither_torch_nor_the_network(finished, tmp_path, command):
    (tmp_path / "table.csv").write_text(cli("export", finished).out)
    program = (
        "import socket, sys; socket.socket.connect = None; sys.modules['torch'] = None\n"
        "from defeater.cli.app import main; main()"
    )
    arguments = [part.format(study=finished, table=tmp_path / "table.csv") for part in command]

    assert subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True).returncode == 0
