"""What the pages say, against exports, recorded files and hashes taken by another route."""

import base64
import csv
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import reported
import studies
from bs4 import BeautifulSoup
from PIL import Image

import defeater
from defeater.record.measurement import read_measurement
from defeater.record.record import Record
from defeater.reporting.html.pictures import embedded

GAUGE = (".allowed", "x1"), (".allowed", "x2"), ("circle", "cx")
KINDS = reported.passed, reported.sampled, reported.pictures, reported.audit, reported.chord, reported.structure


def parsed(report):
    return BeautifulSoup(report.path.read_text("utf-8"), "html.parser")


def words(tag):
    return " ".join(tag.get_text().split())


def figures(tag):
    return [float(text) for text in re.findall(r"-?[\d.]+(?:e[+-]\d+)?", tag.get_text().replace("\N{MINUS SIGN}", "-"))]


def printed(values):
    return pytest.approx(values, rel=6e-3, abs=1e-12)  # three significant digits


def exported(folder, role, key):
    """The mean effect for each value of the column `key`."""
    defeater.export(folder, stream := io.StringIO())
    effects = {}
    for row in csv.DictReader(io.StringIO(stream.getvalue())):
        if row["role"] == role and row["effect"]:
            effects.setdefault(row[key], []).append(float(row["effect"]))
    return {name: np.mean(values) for name, values in effects.items()}


def read_off(marks, ticks, place, tick_place):
    """The values that a reader would take from a chart, by its first and last labelled ticks."""
    (a, low), (b, high) = ((float(tick[tick_place][:-1]), figures(tick)[0]) for tick in (ticks[0], ticks[-1]))
    return [low + (float(mark[place][:-1]) - a) * (high - low) / (b - a) for mark in marks]


@pytest.mark.parametrize("build", reported.OUTCOMES)
def test_a_page_opens_with_its_verdict_and_ends_with_its_hashes(report_of, build):
    report = report_of(build)
    page, folder = parsed(report), report.path.parent
    verdict = json.loads((folder / "receipt.json").read_text("utf-8"))["verdict"]

    assert words(page.select_one(".outcome b")) == verdict["outcome"] == reported.OUTCOMES[build]
    assert page.h1.get_text() == verdict["claim"] and verdict["reason"] in words(page.select_one(".verdict"))
    assert all(note in words(page.header) for note in verdict["notes"])
    last = words(page.select("main > section")[-1])
    for name in ("study.lock", "receipt.json"):
        assert f"{name}{hashlib.sha256((folder / name).read_bytes()).hexdigest()}" in last
    assert "defeater verify ." in last
    assert not re.search(r"\b(None|Undefined)\b(?! (of|from))|nan%|inf%", report.html)


@pytest.mark.parametrize("build", KINDS)
def test_a_bundle_gives_the_same_page_with_no_local_path(report_of, build, tmp_path, tmp_path_factory):
    report = report_of(build)
    defeater.bundle(report.path.parent, tmp_path / "bundle")
    ours, theirs = parsed(report), parsed(defeater.report(tmp_path / "bundle"))
    for section in ours.select("#exploratory") + theirs.select("#exploratory"):  # a bundle leaves those runs behind
        section.decompose()

    assert words(theirs.body) == words(ours.body)
    assert tmp_path_factory.getbasetemp().name not in report.html


@pytest.mark.parametrize("build", [reported.passed, reported.failed, reported.sampled, reported.structure])
def test_each_criterion_shows_its_value_bounds_threshold_and_side(report_of, build):
    report = report_of(build)
    criteria = defeater.verify(report.path.parent).verdict.criteria

    for row, finding in zip(parsed(report).select("#criteria .finding > div"), criteria, strict=True):
        assert words(row.select_one(".result")).endswith(finding.result)
        if finding.value is None:
            continue
        shown = figures(row.select_one(".figure"))
        assert shown == printed([finding.value, finding.lower, finding.upper][: len(shown)])
        assert len(shown) == 3 or finding.lower is None or finding.lower == printed(finding.upper)
        assert figures(row.select_one("svg text")) == printed([finding.threshold])
        start, end, dot = (float(row.select_one(tag)[key][:-1]) for tag, key in GAUGE)
        if finding.id != "P2" or finding.value != finding.threshold:  # a tie fails it
            assert (start <= dot <= end) == (finding.result == "met"), finding


@pytest.mark.parametrize("build", [reported.passed, reported.pictures, reported.chord])
def test_the_controls_are_drawn_where_the_export_puts_them(report_of, build):
    report = report_of(build)
    chart = parsed(report).select_one("#controls")
    ticks = chart.select(".row")[-1].select("text")[:-1]
    span = figures(ticks[-1])[0] - figures(ticks[0])[0]

    for role in ("feature", "control", "planted"):
        expected = sorted(exported(report.path.parent, role, "arm").values())
        marks = chart.select_one(f".{role}").select("circle")
        assert read_off(marks, ticks, "cx", "x") == pytest.approx(expected, abs=span / 1000)


def test_effects_by_seed_and_by_item_are_those_of_the_export(report_of):
    report = report_of(reported.pictures)
    section, folder = parsed(report).select_one("#items"), report.path.parent
    by_item = sorted(exported(folder, "feature", "item").values(), reverse=True)

    by_seed = [figures(cell)[0] for cell in section.select(".row .figure")]
    assert by_seed == printed(list(exported(folder, "feature", "seed").values()))
    ticks = section.select('.plot text[x="-9"]')
    assert read_off(section.select(".plot circle"), ticks, "cy", "y") == pytest.approx(by_item, abs=2e-4)
    assert [figures(row.select("td")[2])[0] for row in section.select("table > tr")] == printed(
        by_item[:3] + by_item[4:]
    )


def test_doses_are_marked_as_sealed_or_over_the_limit(report_of):
    tried = parsed(report_of(reported.passed)).select_one("#doses")
    stopped = parsed(report_of(reported.no_dose))

    rows = [(words(row.select("td")[0]), words(row.select("td")[-1])) for row in tried.select("table > tr")]
    assert rows == [("0.1", ""), ("0.2", "sealed"), ("2", "over the limit")]
    assert len(stopped.select("#doses circle.hollow")) == 2 and not stopped.select(".sealed, #controls, #examples")
    assert "never opened" in words(stopped.header)


def test_a_run_that_stopped_early_says_how_many_controls_it_skipped(report_of):
    report = report_of(reported.failed)
    skipped = 99 - len(exported(report.path.parent, "control", "arm"))

    assert skipped and f"skipped {skipped} of its 99" in words(parsed(report).select_one("#controls"))


def decoded(source):
    return Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))


def test_the_pictures_are_the_first_items_at_the_first_seed(report_of):
    report = report_of(reported.pictures)
    folder, examples = report.path.parent, parsed(report).select(".example")
    own, controls = (read_measurement(Record(folder), name).values["exhibit"] for name in ("test-1", "test-2"))

    assert [words(example.p) for example in examples] == [f"test {n} {reported.MARKUP}" for n in range(6)]
    for n, example in enumerate(examples):
        assert [image["alt"] for image in example.select("img")] == ["unsteered", "steered", "fake", "control"]
        for image, path in zip(example.select("img"), [*own[:, n, 0], controls[0, n, 0]], strict=True):
            assert np.array_equal(decoded(image["src"]), Image.open(folder / path))


def test_a_large_picture_is_downsized_and_anything_else_refused():
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (512, 1024, 3), np.uint8)).save(
        png := io.BytesIO(), "PNG"
    )

    source = embedded(png.getvalue(), "noise.png")["source"]

    assert decoded(source).size == (256, 128) and len(source) < 20_000
    with pytest.raises(defeater.InputError, match=r"cut\.png"):
        embedded(png.getvalue()[:5000], "cut.png")


def test_a_chord_page_has_every_gate_replicate_and_candidate(report_of):
    report = report_of(reported.seed_local)
    page, details = parsed(report), defeater.verify(report.path.parent).verdict.details

    assert [words(gate)[2:] for gate in page.select(".gate .result")] == ["met"] * 4 + ["refuted"]
    assert len(page.select(".ladder .reached")) == 4 and "Not tried" in words(page.select_one("#ladder"))
    assert len(page.select("#timing .track")) == 3 and "praise" in words(page.select_one("#rivals"))
    geometry = [value for n, row in enumerate(details["invariance"]["geometry"]) for value in row[:n] + row[n + 1 :]]
    known = [value for value in geometry if value is not None]
    assert [figures(cell)[0] for cell in page.select(".matrix td[style]")] == pytest.approx(known, abs=0.005)
    assert len(page.select(".matrix .short")) == sum(value < 0.7 for value in known) > 0
    listed = [figures(row.td)[0] for row in page.select("#candidates table > tr")]
    assert listed == [one["latent"] for search in details["searches"] for one in search["candidates"]]


def test_the_source_term_stands_once_after_a_pass_and_otherwise_nowhere(report_of, tmp_path):
    folder = shutil.copytree(report_of(reported.seed_local).path.parent, tmp_path / "study")
    (folder / "explored.jsonl").write_text(reported.looked_at("words ZŌON in /home/ann/secret.csv", ["Zōon", " dog"]))
    withheld = defeater.report(folder).html

    assert report_of(reported.chord).html.count("Zōon") == 1 and "secret" not in report_of(reported.chord).html
    assert "words [withheld] in [a local path]" in withheld and " dog" in withheld
    assert not re.search("zōon|secret|/home", withheld + report_of(reported.cannot_do).html, re.IGNORECASE)


def test_an_amendment_cannot_turn_a_fail_into_a_clean_pass(weights, tmp_path):
    rule = reported.CLASSIC | {"min_effect": 50.0}
    defeater.freeze(studies.write(tmp_path, weights, rule=rule, steer={"doses": [0.2]}))
    defeater.run(tmp_path)
    studies.write(tmp_path, weights, rule=reported.CLASSIC, steer={"doses": [0.2]})
    defeater.freeze(tmp_path, amend="see /home/ann/notes.txt")
    assert defeater.run(tmp_path).outcome == "PASS"

    report = defeater.report(tmp_path)

    header = parsed(report).header
    assert words(header.select_one(".kicker")).endswith("not preregistered") and not header.select(".verdict.pass")
    assert "lock 1 ended in FAIL" in words(header) and "seen before" in words(header.select_one(".outcome"))
    assert "rule.min_effect: 50.0 -&gt; 0.5" in report.html and "/home" not in report.html


def test_exploration_stands_apart_and_its_damage_is_told(report_of, tmp_path):
    folder = shutil.copytree(report_of(reported.sampled).path.parent, tmp_path / "study")
    [run] = (folder / "exploratory").iterdir()
    before = parsed(defeater.report(folder))
    assert "steer.doses=[0.5]" in words(before.select_one("#exploratory").extract())
    assert words(parsed(defeater.report(run)).select_one(".outcome b")).startswith("EXPLORATORY")

    (run / "receipt.json").write_text("{}")
    (folder / "explored.jsonl").write_bytes(b'\xff\n{"latent": 1}\n[[[\n' + reported.looked_at("words", []).encode())
    after = parsed(defeater.report(folder))

    apart = words(after.select_one("#exploratory").extract())
    assert "does not verify" in apart and "3 lines of" in apart and "1 latent in 1 look" in apart
    assert words(after) == words(before)


def test_no_page_is_written_from_a_changed_or_unfinished_record(finished, weights, tmp_path):
    (finished / "record/1/test-1.0.safetensors").write_bytes(b"")
    defeater.freeze(unfinished := studies.write(tmp_path / "unfinished", weights))

    assert (studies.cli("report", finished).code, studies.cli("report", unfinished).code) == (3, 2)
    assert not list(tmp_path.rglob("report.html"))


def test_a_link_in_the_reports_place_is_replaced_and_not_followed(finished, tmp_path):
    (tmp_path / "other").write_text("kept")
    (finished / "report.html").symlink_to(tmp_path / "other")

    assert studies.cli("report", finished, "--json").json == {"report": str(finished / "report.html")}
    assert (tmp_path / "other").read_text() == "kept" and not (finished / "report.html").is_symlink()


def test_no_kind_of_report_needs_torch(report_of):
    code = "import sys, defeater; sys.modules['torch'] = None; [defeater.report(folder) for folder in sys.argv[1:]]"

    subprocess.run([sys.executable, "-c", code, *(report_of(build).path.parent for build in KINDS)], check=True)
