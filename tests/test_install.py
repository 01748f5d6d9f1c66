"""Installed outside the checkout, it runs a study and writes its report."""

import os
import shutil
import subprocess
import sys

import pytest
from studies import write

from defeater.workflows.init import TEMPLATES

# A process that can find the dependencies, and defeater only where it was just installed.
PROGRAM = """
import pathlib, sys, defeater
assert pathlib.Path(defeater.__file__).is_relative_to(sys.argv[1]), defeater.__file__
defeater.freeze("study")
print(defeater.run("study").outcome)
"""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip(*arguments):
    call(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_a_study(origin, request, tmp_path, weights):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(request.config.rootpath / "src", source / "src")
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(request.config.rootpath / name, source)
    if origin == "wheel":
        pip("wheel", source, "--wheel-dir", tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    else:
        for step in "init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test":
            call("git", *step.split(), cwd=source)
        requirement = f"git+{source.as_uri()}"
    pip("install", requirement, "--target", site)
    shutil.rmtree(source)
    write(tmp_path / "study", weights, rule={"name": "classic"})
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    assert call(sys.executable, "-c", PROGRAM, site, **outside).strip() == "PASS"
    call(site / "bin" / "defeater", "report", "study", **outside)

    assert "Latent 0 makes the model say dog" in (tmp_path / "study" / "report.html").read_text()
    shipped = site / "defeater" / "study" / "templates"
    assert {p.relative_to(shipped) for p in shipped.rglob("*")} == {
        p.relative_to(TEMPLATES) for p in TEMPLATES.rglob("*")
    }
