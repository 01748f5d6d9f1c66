"""The builder and the engine against a published result, and the templates against their models."""

import tomllib

import pytest
from chord_world import write_toml

import defeater
from defeater.backends.interface import UNSTEERED, Score
from defeater.protocols.chord.readouts import OUTCOME
from defeater.protocols.chord.stored import towards_answer
from defeater.study.chord.items import CrossedItems
from defeater.study.load import load_study
from defeater.workflows.init import TEMPLATES

OPENINGS = [
    "Then, {one} and {two} walked to the {place}.",
    "When {one} and {two} got to the {place},",
    "After {one} and {two} spent the day at the {place},",
    "While {one} and {two} were waiting at the {place},",
    "Friends {one} and {two} met at the {place}.",
]
ENDINGS = ["{subject} gave a {thing} to", "{subject} decided to give a {thing} to", "{subject} handed the {thing} to"]


def test_gpt2_does_the_indirect_object_task_as_wang_et_al_report(tmp_path):
    """arXiv 2211.00593: a mean logit difference of 3.56, and the right name preferred 99.3% of the time."""
    design = tomllib.loads((TEMPLATES / "chord" / "items.toml").read_text())
    templates = [f"{opening} {ending}" for opening in OPENINGS for ending in ENDINGS]
    places = {"outing": ["park", "garden", "restaurant", "store"], "workplace": ["office", "school", "hospital"]}
    write_toml(
        tmp_path / "items.toml", design | {"discovery": {"pairs": 75, "templates": templates, "fillers": places}}
    )
    items = CrossedItems(design="items.toml", reference=("It is",)).read(tmp_path)["discovery"]

    [outcome] = defeater.LanguageModel.load("openai-community/gpt2").measure(items, [UNSTEERED], [Score(OUTCOME)])

    margins = outcome[0, :, 0] * towards_answer(items)
    # These templates are not the paper's, and one template's mean differs from another's by a logit or so.
    assert margins.mean() == pytest.approx(3.56, abs=0.6)
    assert (margins > 0).mean() >= 0.97  # at 99.3%, more than 4 misses in 150 has a chance under 1%


@pytest.mark.parametrize("template", ["chord", "impostor"])
def test_a_template_freezes_as_written_with_the_default_thresholds(tmp_path, template):
    defeater.freeze(defeater.init(tmp_path, template))

    thresholds = load_study(tmp_path).thresholds
    assert (tmp_path / "study.lock").is_file() and thresholds == type(thresholds)()
