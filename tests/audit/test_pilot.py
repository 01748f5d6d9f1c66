import pytest
from planted_study import write_study
from studies import SPLITS, cli, snapshot

import defeater
from defeater.backends.language.engine import Engine
from defeater.errors import InputError
from defeater.workflows.pilot import pilot


def study(folder, weights, **tables):
    return write_study(folder, weights, **{"steer": {"doses": [0.2, 0.5, 8.0]}} | tables)


def test_a_pilot_foretells_the_run_without_a_held_out_item(weights, tmp_path, monkeypatch):
    seen = set()
    for name in "measure", "prove", "trace", "gradient":

        def watch(self, items, *rest, method=getattr(Engine, name)):  # noqa: B008
            seen.update(item.prompt for item in items)
            return method(self, items, *rest)

        monkeypatch.setattr(Engine, name, watch)
    before = snapshot(study(tmp_path, weights))
    found = pilot(tmp_path)
    assert seen >= set(SPLITS["calibration"]) and not seen & set(SPLITS["test"])
    assert snapshot(tmp_path) == before
    assert [row["admissible"] for row in found["doses"]] == [True, True, False]
    assert found["power"] > 0.99 and (found["items_needed"], found["reference_items_needed"]) == (60, 120)
    assert found["cells"] == 64 * 105 and found["seconds"] > 0 and found["peak_bytes"]["host"] > 2**27

    defeater.freeze(tmp_path)
    verdict = defeater.run(tmp_path)
    assert (verdict.outcome, verdict.details["dose"]) == ("PASS", found["dose"])
    assert verdict.criteria[0].value == pytest.approx(found["effect"], rel=0.15)


def test_a_smaller_declared_effect_needs_more_items(weights, tmp_path):
    folder = study(tmp_path, weights, items={"test": SPLITS["test"][:10]})
    near, nearer, under = (pilot(folder, effect=effect) for effect in (0.82, 0.81, 0.7))
    assert near["power"] == 0 and near["items_needed"] > 60 and under["items_needed"] is None
    assert nearer["items_needed"] / near["items_needed"] == pytest.approx(4, rel=0.05)  # half the margin
    assert f"needs {near['items_needed']} " in cli("pilot", folder, "--effect", 0.82).out


def test_a_pilot_shows_the_curve_when_no_dose_is_admissible(weights, tmp_path):
    folder = study(tmp_path, weights, steer={"doses": [8.0]})
    found = cli("pilot", folder, "--json").json
    assert found["dose"] is None and len(found["doses"]) == 1 and "No dose" in found["halt"]
    with pytest.raises(InputError, match="calibration"):
        pilot(study(tmp_path, weights, items={"calibration": SPLITS["calibration"][:1]}))
