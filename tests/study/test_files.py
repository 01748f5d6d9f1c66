"""Item files and study files, as people and spreadsheets save them."""

import contextlib
import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from defeater.errors import InputError
from defeater.study import items, tables
from defeater.study.items import read_items
from defeater.study.load import load_study
from defeater.workflows.init import TEMPLATES, init

seeded = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])

ROWS = [[" Café, s'il vous plaît; 007 ", " 1.50"], ['She said "no" \u2013 naïve', " true"], ["=1+1", " NA"]]


def table(header=("prompt", "target"), separator=",", end="\n", rows=ROWS):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=end).writerows([header, *rows])
    return text.getvalue()


def read(folder, content, name="items.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_items(name, "test", folder)


SAVED = {
    "clean": table(),
    "byte-order mark": table().encode("utf-8-sig"),
    "CRLF": table(end="\r\n"),
    "CR": table(end="\r"),
    "UTF-16 with tabs": table(separator="\t", end="\r\n").encode("utf-16"),
    "Windows-1252": table().encode("cp1252"),
    "semicolons": table(separator=";"),
    "separator hint": "sep=;\n" + table(separator=";"),
    "title rows": "My prompts, 2027\n\n" + table(),
    "title that is a column's name": "Prompt\n" + table(),
    "blank rows": table().replace("\n", "\n,\n\n"),
    "capitals and spaces": table(header=(" Prompt", "TARGET ")),
    "empty columns": table().replace("\n", ",,\n"),
    "repeated header": table(rows=[ROWS[0], ["prompt", "target"], *ROWS[1:]]),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert [[item.prompt, *item.target] for item in read(tmp_path, content)] == ROWS


def test_one_column_may_hold_commas_without_quotes(tmp_path):
    assert [item.prompt for item in read(tmp_path, 'prompt\nWell, the\n"So, a"\n')] == ["Well, the", "So, a"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("prompt,target\nWell, the, dog\n", "line 2: it has 3 cells"),
        ("prompt, target\nThe, dog\n", "space after it"),
        ("text\nThe\n", "column prompt"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ('prompt\n"Hello," she said\n', "line 2"),
        ("prompt,target\n, dog\n", "line 2: the prompt is empty"),
        ("id,prompt\n1,a\n1,b\n", "used twice"),
        (b"PK\x03\x04\x00\x00\x81\x8d", "not text"),
        ("", "column prompt"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, content)


@seeded
@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\n\ufeff"), min_size=1).filter(str.strip)
)
def test_utf8_text_is_never_retyped_or_trimmed(tmp_path, prompt):
    assert read(tmp_path, prompt + "\n", "items.txt")[0].prompt == prompt


@pytest.mark.parametrize(
    "prompt", ["é", "Café", "naïve façade", "£5", "\u201cHi\u201d", "Größe", "a \u2013 b", "½ cup"]
)
def test_short_windows_files_are_not_garbled(tmp_path, prompt):
    assert read(tmp_path, f"{prompt}\r\n".encode("cp1252"), "items.txt")[0].prompt == prompt


def test_json_lines_may_give_several_answers(tmp_path):
    [item, bare] = read(tmp_path, '{"Prompt": "a", "target": [" b", " c"], "group": 1}\n\n"d"\n', "items.jsonl")

    assert (item.target, item.group, bare.prompt) == ((" b", " c"), "1", "d")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["1,5", "-2", ""], [1.5, -2, None]), (["0,125", "1,250"], [0.125, 1.25]), (["1,250"], None)],
)
def test_a_decimal_comma_is_read_unless_it_could_group_thousands(tmp_path, cells, expected):
    (tmp_path / "t.csv").write_text(table(("a", "b"), ";", rows=[["x", cell] for cell in cells]))
    with pytest.raises(InputError, match="thousands") if expected is None else contextlib.nullcontext():
        assert tables.read_table(tmp_path / "t.csv", ["a", "b"]).numbers("b") == expected


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(tables.MAX_FILE_BYTES + 1)
    monkeypatch.setattr(items, "MAX_ITEMS", 2)

    with pytest.raises(InputError, match="MiB"):
        read_items("huge.txt", "test", tmp_path)
    with pytest.raises(InputError, match="more than 2 items"):
        read(tmp_path, "a\nb\nc\n", "items.txt")
    with pytest.raises(InputError, match="characters"):
        read(tmp_path, "prompt\n" + "a" * 100_001)


@st.composite
def mangled(draw, original):
    content = bytearray(original)
    for _ in range(draw(st.integers(1, 5))):
        at = draw(st.integers(0, len(content)))
        content[at : at + draw(st.integers(0, 12))] = draw(
            st.binary(max_size=3) | st.sampled_from([b'"', b"[", b"\n", b"1"])
        )
    return bytes(content)


@seeded
@given(mangled(table().encode()), mangled(b'{"prompt": "a", "target": [" b"], "id": 3}\n"c"\n'))
def test_a_mangled_item_file_gives_items_or_a_message(tmp_path, as_table, as_json):
    for name, content in ("a.csv", as_table), ("a.jsonl", as_json), ("a.txt", as_table):
        try:
            assert all(item.prompt.strip() for item in read(tmp_path, content, name))
        except InputError as error:
            assert name in str(error) and error.fix


STUDY = (TEMPLATES / "steering" / "study.toml").read_text()


@seeded
@given(mangled(STUDY.encode()))
def test_a_mangled_study_gives_a_study_or_a_message(tmp_path, content):
    (tmp_path / "study.toml").write_bytes(content)
    try:
        assert load_study(tmp_path).kind == "steering"
    except InputError as error:
        assert "study.toml" in str(error) and error.fix


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_study_reads_the_same_from_a_windows_editor(tmp_path, encoding):
    (tmp_path / "study.toml").write_bytes(STUDY.replace("religion", "piété").replace("\n", "\r\n").encode(encoding))

    assert load_study(tmp_path).feature.label == "piété"


@pytest.mark.parametrize("template", sorted(path.parent.name for path in TEMPLATES.glob("*/study.toml")))
def test_every_template_is_a_valid_study_with_separate_splits(template, tmp_path):
    splits = load_study(init(tmp_path, template)).read_items(tmp_path)

    items.refuse_overlap(splits)
    assert splits["test"]


def test_the_fence_of_a_table_pasted_from_markdown_is_no_item(tmp_path):
    (tmp_path / "items.csv").write_text("```csv\nprompt,target\nThe cat sat on the, mat\n```\n")

    assert [item.prompt for item in items.read_items("items.csv", "test", tmp_path)] == ["The cat sat on the"]
