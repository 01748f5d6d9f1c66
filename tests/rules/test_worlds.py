import json

import numpy as np
import pytest
from typer.testing import CliRunner

from defeater.cli.app import app
from defeater.errors import InputError
from defeater.reporting.terminal.error_rates import show
from defeater.rules.bounds import share_bound
from defeater.rules.steering import judge
from defeater.rules.worlds import audit, steering
from defeater.workflows.error_rates import error_rates

TRIALS = 100


@pytest.mark.parametrize(("name", "truth", "_", "design"), steering.DESIGNS, ids=[row[0] for row in steering.DESIGNS])
def test_the_strict_rule_keeps_its_error_rates(name, truth, _, design):
    rng = np.random.default_rng(0)
    passes = sum(judge(design.draw(rng), steering.STRICT).outcome == "PASS" for _ in range(TRIALS))
    bound = share_bound(passes, TRIALS)
    assert bound.upper >= 0.9 if truth == "true" else bound.lower <= 0.05


def test_sharing_controls_keeps_the_false_discovery_rate():
    rng = np.random.default_rng(0)
    trials = [audit.Audit(labels=40, true=8, factors=3).trial(rng) for _ in range(150)]
    assert 0 < np.mean([trial["false discoveries"] for trial in trials]) < 0.065  # 0.04 is expected, give or take 0.008
    assert np.mean([trial["power"] for trial in trials]) > 0.9


def test_the_command_gives_each_rate_with_its_interval(capsys):
    command = ["error-rates", "--only", "lopsided damage", "--only", "shared controls", "--scale", "0.05", "--json"]
    document = json.loads(CliRunner().invoke(app, command).stdout)
    strict, classic = document["worlds"]
    assert (strict["rule"], strict["truth"], strict["trials"]) == ("strict", "null", 50) and strict["pass_rate"] <= 0.04
    assert (classic["pass_rate"], classic["lower"]) == (1, pytest.approx(0.025 ** (1 / classic["trials"])))
    assert [row["measure"] for row in document["audits"]] == ["false discoveries", "power"]
    show(document)
    assert "lopsided damage" in capsys.readouterr().out
    with pytest.raises(InputError, match="Did you mean 'damage'"):
        error_rates(only=["damge"])
