import csv
import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import cells, effects
from typer.testing import CliRunner

from defeater.cli.app import app
from defeater.errors import InputError
from defeater.protocols.common.rows import write_effects
from defeater.protocols.steering.table import read_effects
from defeater.rules import steering
from defeater.rules.effects import Cells, Effects, MeasuredArm
from defeater.rules.worlds.steering import CLASSIC, STRICT, Design
from defeater.workflows.judge import judge

SMALL = """arm,role,item,seed,effect,collateral
f,feature,a,0,2.5,0.25
f,feature,b,0,-1.5,0.5
c,control,a,0,0.125,
c,control,b,0,1e-3,
"""


def text_of(measured, rule=STRICT):
    write_effects(measured, stream := io.StringIO(newline=""), rule)
    return stream.getvalue()


def saved(folder, text, encoding="utf-8"):
    (path := folder / "table.csv").write_bytes(text.encode(encoding))
    return path


def drawn(**changes):
    return Design(4.0, seeds=1, seed_sd=0.0, **changes).draw(np.random.default_rng(0))


def with_reference_collateral():
    feature, *others = effects(seeds=1).arms
    others = [replace(arm, collateral=None) for arm in others]
    return Effects([replace(feature, collateral=cells(np.linspace(0, 9, 70))), *others])


@pytest.mark.parametrize(
    ("measured", "rule"),
    [
        (drawn(), STRICT),
        (drawn(group_size=2), STRICT.model_copy(update={"tolerance": 0.5})),
        (drawn(), CLASSIC.model_copy(update={"seed": 7, "min_seed_effect": 4.5})),
        (effects(seeds=1, labels={"strata": ["x", "y", None] * 20}, controls=[0.0]), CLASSIC),
        (effects(0.5, controls=[1.0, 0.0], planned=99), STRICT),
        (effects(controls=[-np.inf, np.nan]), STRICT),
        (with_reference_collateral(), STRICT),
    ],
)
def test_an_export_alone_gives_the_runs_verdict(tmp_path, measured, rule):
    verdict, expected = judge(saved(tmp_path, text_of(measured, rule.resolved()))), steering.judge(measured, rule)
    assert (verdict.outcome, verdict.reason, verdict.criteria) == (expected.outcome, expected.reason, expected.criteria)


@pytest.mark.parametrize(
    ("changes", "code"), [({}, 0), ({"feature": 1.0}, 10), ({"items": 8}, 11), ({"zero": 1.0}, 12)]
)
def test_exit_codes_and_the_caveat(tmp_path, changes, code):
    rows = (",".join(line.split(",")[:6]) for line in text_of(effects(seeds=1, **changes)).splitlines())
    command = ["judge", str(saved(tmp_path, "\n".join(rows))), "--min-effect", "2", "--max-collateral", "5"]
    plain, as_json = CliRunner().invoke(app, command), CliRunner().invoke(app, [*command, "--json"])
    assert plain.exit_code == as_json.exit_code == code
    assert "not preregistered" in plain.stdout and json.loads(as_json.stdout)["preregistered"] is False


def test_options_override_the_table_and_thresholds_have_no_default(tmp_path):
    assert judge(saved(tmp_path, text_of(drawn())), min_effect=6.0).failed == ["S1"]
    for options, cause in [({}, "min_effect"), ({"min_effect": np.nan, "max_collateral": 1.0}, "nan is not allowed")]:
        with pytest.raises(InputError, match=cause):
            judge(saved(tmp_path, SMALL), **options)


def test_judging_imports_neither_torch_nor_scipys_statistics(tmp_path):
    command = [sys.executable, "-X", "importtime", "-c", "from defeater.cli.app import main; main()", "judge"]
    done = subprocess.run([*command, saved(tmp_path, text_of(drawn()))], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "numpy" in imported and not imported & {"torch", "scipy.stats"}


names = st.text("=+-@'\",;\t\n é1", min_size=1, max_size=5).map(lambda text: text + "x")


@settings(derandomize=True, deadline=None, max_examples=80)
@given(names, st.lists(names, min_size=1, max_size=3, unique=True), st.floats(allow_nan=False))
def test_an_export_has_no_live_formula_and_reads_back_unchanged(tmp_path_factory, name, items, value):
    written = Cells(np.full((len(items), 1), value), items, [3], groups=items)
    text = text_of(Effects([MeasuredArm(name, "feature", written, written)]))
    for row in csv.DictReader(io.StringIO(text, newline="")):
        assert not any(row[column].lstrip()[0] in "=+-@" for column in ("arm", "item", "group"))
        assert row["effect"] == ("'-inf" if value == -np.inf else repr(value))
    (arm,) = read_effects(saved(tmp_path_factory.getbasetemp(), text))[0].arms
    assert (arm.name, arm.effect.items, arm.effect.groups, arm.effect.seeds) == (name, items, items, [3])
    assert (arm.collateral.values == value).all()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SMALL.replace("\n", "\r\n"), "utf-8-sig"),
        (SMALL.replace(",", "\t"), "utf-16"),
        (SMALL.replace(",", ";").replace(".", ","), "cp1252"),
        ("Results of May\n\n" + SMALL.title().replace("\n", "\n,,,,,\n"), "utf-8"),
        (SMALL.replace(",\n", ",NA\n").replace(",0,", ",0.0,").replace("-", "\N{MINUS SIGN}"), "utf-8"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, encoding):
    feature, control = read_effects(saved(tmp_path, text, encoding))[0].arms
    assert feature.effect.values.tolist() == [[2.5], [-1.5]] and feature.collateral.values.tolist() == [[0.25], [0.5]]
    assert control.effect.values.tolist() == [[0.125], [0.001]] and control.collateral is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("c,control,b,0,1e-3,\n", "", "arm 'c' on item 'b', seed 0 is missing"),
        ("c,control,b,0,1e-3,\n", "c,control,a,0,1,\n", "line 5.*repeated"),
        ("c,control,b,0,1e-3,\n", "c,control,b,0,,\n", "line 5.*missing"),
        ("-1.5,0.5", "-1.5,", "line 3.*lack one"),
        ("-1.5,0.5", ",0.5", "line 3.*lack one"),
        ("c,control", "c,contrl", "Did you mean 'control'"),
        ("c,control", "c,feature", "both have the role feature"),
        ("c,control,b", "c,zero,b", "both control and zero"),
        ("f,feature", "f,control", "role feature"),
        ("2.5", "high", "line 2, effect.*not a number"),
        ("a,0,2.5", "a,0.5,2.5", "line 2, seed"),
        ("collateral", "harm", "collateral"),
    ],
)
def test_nothing_is_dropped_or_guessed(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_effects(saved(tmp_path, SMALL.replace(old, new)))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, len(SMALL)), st.integers(0, 6), st.text(',;"\n.-e019 naif', max_size=5))
def test_a_damaged_table_gives_a_verdict_or_a_message_and_never_passes(tmp_path_factory, at, cut, insert):
    path = saved(tmp_path_factory.getbasetemp(), SMALL[:at] + insert + SMALL[at + cut :])
    try:
        assert judge(path, min_effect=1.0, max_collateral=1.0).outcome != "PASS"
    except InputError as error:
        assert error.file == path
