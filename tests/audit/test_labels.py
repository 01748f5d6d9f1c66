import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from defeater.errors import InputError
from defeater.study.labels import Label, read_labels

EXPORT = [
    {
        "modelId": "gpt2-small",
        "layer": "6-res-jb",
        "index": "204",
        "description": " words about cafés",
        "typeName": "x",
    },
    {"modelId": "gpt2-small", "layer": "6-res-jb", "index": "0", "description": "dogs", "embedding": [0.5]},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in EXPORT).encode()


def read(folder, name, content, only=()):
    (folder / name).write_bytes(content)
    return [label for *_, label in read_labels(folder / name, frozenset(only))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("batch-0.jsonl.gz", gzip.compress(LINES, mtime=0)),
        ("batch-0.jsonl", LINES),
        ("export.json", json.dumps(EXPORT).encode()),
        ("export.json", json.dumps({"explanations": EXPORT}).encode()),
        ("labels.csv", "My labels\r\nLatent;Label\r\n204,0;words about cafés\r\n;\r\n0;dogs\r\n".encode("cp1252")),
    ],
    ids=range(5),
)
def test_every_form_gives_the_same_claims(tmp_path, name, content):
    assert read(tmp_path, name, content) == [
        Label(latent=204, label="words about cafés"),
        Label(latent=0, label="dogs"),
    ]
    assert [label.latent for label in read(tmp_path, name, content, only=[0])] == [0]


def test_answers_are_kept_as_written(tmp_path):
    [label] = read(tmp_path, "labels.csv", b"latent,label,target,target 2,contrast\n3,pets, dog, cat ,\n")
    assert (label.target, label.contrast) == ((" dog", " cat "), ())


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("references to dogs and other pets", ["dogs", "pets"]),
        ('the word "the" in various contexts', ["the"]),
        ("mentions of 'New York' or \u201cParis,\u201d", ["New York", "Paris"]),
        ("a dog's owner's well-being", ["dog's", "owner's", "well-being"]),
        ("{word} {label}", ["label"]),
    ],
)
def test_a_label_stands_for_what_it_quotes_or_names(label, words):
    claim = Label(latent=0, label=label)
    assert claim.filled((" {word}", "a {label}", 7)) == (*(f" {word}" for word in words), f"a {label}", 7)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["index", "description", "target", "explanations", "layer"]), inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(json_values, st.integers(0, 200))
def test_any_file_gives_claims_or_a_message(tmp_path_factory, document, cut):
    cases = ("x.json", json.dumps(document).encode()), ("x.gz", gzip.compress(LINES, mtime=0)[:cut])
    for name, content in cases:
        try:
            assert all(label.label for label in read(tmp_path_factory.getbasetemp(), name, content))
        except InputError as error:
            assert error.file.name == name
