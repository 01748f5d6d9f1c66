import numpy as np
import pytest

from defeater.protocols.chord import plan
from defeater.protocols.structure.plan import cells
from defeater.study.chord.constructs import CONSTRUCTS
from defeater.study.chord.dossier import read_source
from defeater.study.chord.items import opposed
from defeater.study.items import refuse_overlap
from defeater.study.load import load_study
from defeater.workflows.init import init


@pytest.mark.parametrize("template", ["orienting", "outcome", "commitment", "care"])
def test_a_construct_faces_its_mandatory_rivals_and_keeps_its_term_private(tmp_path, template):
    study = load_study(init(tmp_path, template))
    items = study.read_items(tmp_path)

    refuse_overlap(items)
    plan.check_dossier(study, tmp_path)
    plan.check_rivals(study, items)
    plan.check_indicators(study, items)
    assert read_source(tmp_path).passage.startswith("Model-written paraphrase")
    for rival in CONSTRUCTS[study.dossier.library].rivals:
        assert np.mean(opposed(items["test"], rival)) == pytest.approx(0.5)


def test_the_structure_template_crosses_four_variables(tmp_path):
    study = load_study(init(tmp_path, "structure"))
    items = study.read_items(tmp_path)

    refuse_overlap(items)
    assert len(set(cells(study, items["discovery"]))) == len(set(cells(study, items["test"]))) == 2**4
