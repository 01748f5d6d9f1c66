"""The builder of crossed items, and the same items as plain tables."""

import csv
from collections import Counter

import pytest
from chord_world import DESIGN, updated, write_toml
from hypothesis import given, settings
from hypothesis import strategies as st

from defeater.errors import InputError
from defeater.study.chord.design import Design, build
from defeater.study.chord.items import CrossedItems

REFERENCE = ("It is",)


def rows(template, pairs=4, **changes):
    splits = {"discovery": {"pairs": pairs, "templates": [template]}, "probe": None}
    return build(Design(**updated(DESIGN, splits | changes)))["discovery"]


@settings(derandomize=True, deadline=None, max_examples=10)
@given(seed=st.integers(0, 2**32 - 1))
def test_items_are_balanced_never_repeat_and_differ_from_their_twin_only_in_the_variable(seed):
    splits = build(Design(**DESIGN, seed=seed))

    prompts = [row["prompt"] for split in splits.values() for row in split]
    assert len(set(prompts)) == len(prompts) == 2 * (48 + 96 + 24)
    cells = Counter(tuple(row[key] for key in ("level", "praise", "domain", "paraphrase")) for row in splits["test"])
    assert list(cells.values()) == [192 // 16] * 16
    for low, high in zip(splits["test"][::2], splits["test"][1::2], strict=True):
        assert low["prompt"].replace(f" {low['noun']} ", f" {high['noun']} ") == high["prompt"]
        assert high["irrelevant"] == high["prompt"].replace(f" {high['size']} ", " no ")


def test_numbered_draws_differ_forms_belong_together_and_doubled_braces_are_text():
    fillers = {"pet": [{"one": "cat", "many": "cats"}, {"one": "mouse", "many": "mice"}]}

    built = rows("{{{pet.one} {pet.many} {pet#2.one}}} {noun}", pairs=6, fillers=fillers)

    assert {row["prompt"].rpartition(" ")[0] for row in built} == {"{cat cats mouse}", "{mouse mice cat}"}


@pytest.mark.parametrize(
    ("template", "changes", "words"),
    [
        ("{noun} {vreb}", {}, "Did you mean 'verb'"),
        ("{verb} only", {}, "both levels give the prompt"),
        ("{noun}", {"pairs": 5}, "ran out of new prompts after 4 pairs"),
        ("{noun} {verb#7}", {}, "7 different fillers are needed"),
        ("{noun} {verb.past}", {}, "does not fit"),
        ("{noun} {a}", {"factors": {"loop": {"x": {"a": "{b}", "b": "{a}"}}}}, "through itself"),
        ("{noun}", {"factors": {"level": {"yes": {}, "no": {}}}}, "levels 0 and 1"),
        ("{noun}", {"factors": {f"f{n}": {"0": {}, "1": {}} for n in range(40)}}, "more than 100,000 cells"),
        (
            "{noun} {s0}",
            {"factors": {"f": {"x": {f"s{n}": f"{{s{n + 1}}}" * 2 for n in range(40)} | {"s40": "x"}}}},
            "grows",
        ),
    ],
)
def test_a_faulty_design_is_refused_with_its_fix(template, changes, words):
    with pytest.raises(InputError, match=words):
        rows(template, **changes)


def tables(folder, edit=lambda rows: rows):
    for split, built in build(Design(**DESIGN)).items():
        with (folder / f"{split}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(built[1]))
            writer.writeheader()
            writer.writerows(edit(built))
    return CrossedItems(discovery="discovery.csv", test="test.csv", reference=REFERENCE).read(folder)


def test_a_table_in_any_order_gives_the_items_of_the_design(tmp_path):
    write_toml(tmp_path / "items.toml", DESIGN)
    designed = CrossedItems(design="items.toml", reference=REFERENCE).read(tmp_path)

    read = tables(tmp_path, lambda rows: rows[1::2] + rows[::2])

    def contents(items):
        return [(item.prompt, item.target, item.contrast, item.group, item.columns) for item in items]

    assert contents(read["test"]) == contents(designed["test"])
    assert read["test"][0].target == (" yes",)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda rows: rows[1:], "pair '1' is not one item of level 0 and one of level 1"),
        (lambda rows: [rows[0] | {"level": "2"}, *rows[1:]], "Write 0 or 1"),
        (lambda rows: [rows[0] | {"level": "nan"}, *rows[1:]], "Write a number"),
        (lambda rows: [rows[0] | {"high": ""}, *rows[1:]], "has no 'high'"),
    ],
)
def test_a_faulty_table_is_refused_by_file_and_item(tmp_path, edit, words):
    with pytest.raises(InputError, match=f"(?s)csv: .*{words}"):
        tables(tmp_path, edit)
