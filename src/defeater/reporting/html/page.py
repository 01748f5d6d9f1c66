"""One self-contained page, for a file and for a notebook."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import partial
from html import escape
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jinja2 import ChainableUndefined, Environment, PackageLoader
from markupsafe import Markup

from defeater.protocols.kinds import standing_notes
from defeater.record.files import plain
from defeater.record.record import Record
from defeater.reporting.html.discretion import Discretion
from defeater.reporting.html.explored import explored
from defeater.reporting.html.provenance import provenance
from defeater.reporting.html.scale import Scale, extent
from defeater.reporting.text import literal, number
from defeater.rules.bounds import ALPHA
from defeater.rules.verdict import Verdict

_ASSETS = "page.css", "page.js"
_EXPONENT = re.compile(r"e([+-])0(?=\d)")


@dataclass(frozen=True)
class Report:
    path: Path
    html: str = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        """In a frame, so that neither the page's styles nor the notebook's reach the other."""
        style = "width:100%;height:48rem;border:1px solid #8884;resize:vertical"
        return f'<iframe title="Report" sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def render(record: Record, verdict: Verdict, runs: list[dict[str, Any]]) -> str:
    """`runs` are the study's exploratory runs, each with its settings, outcome and reason."""
    kind, origin, standing = record.study.kind, provenance(record), standing_notes(record)
    module = f"{__package__}.{kind}"
    content = {
        "verdict": verdict.as_json(),
        "standing": standing,
        "caveats": verdict.notes[len(standing) :],
        "study": origin["lock"]["study"],
        "record": origin,
        "exploration": explored(record.folder) | {"runs": runs},
        **(import_module(module).view(record, verdict) if find_spec(module) else {}),
    }
    style, script = (files(__package__).joinpath("templates", name).read_text("utf-8") for name in _ASSETS)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": Markup(style), "script": Markup(script), "script_hash": Markup(script_hash)}
    return _environment(Discretion(record)).get_template(f"{kind}.html").render(plain(content) | assets)


def _environment(discretion: Discretion) -> Environment:
    def shown(value: Any) -> Any:
        """Every value on the page passes through here, and is then escaped."""
        if isinstance(value, Markup) or not isinstance(value, str):
            return "" if value is None else value
        return literal(discretion.without_paths(value).replace("\n", "↵")).plain

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=shown,
        undefined=ChainableUndefined,  # a run that stopped early has no figures from there on
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"Scale": Scale, "extent": extent, "confidence": f"{1 - ALPHA:.0%}"}
    environment.filters |= {
        "number": _number,
        "typeset": _typeset,
        "counted": _counted,
        "abridged": _abridged,
        "estimates": _estimates,
        "json": partial(json.dumps, ensure_ascii=False),
        "guarded": discretion.guarded,
    }
    return environment


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return ""
    return _EXPONENT.sub(r"e\1", number(value or 0)).replace("-", "\N{MINUS SIGN}")


def _typeset(needs: str) -> str:
    return needs.replace(">=", "≥").replace("<=", "≤").replace(" - ", " \N{MINUS SIGN} ")


def _counted(size: int, noun: str) -> str:
    return f"{size:,} {noun}{'s' * (size != 1)}"


def _abridged(text: str, most: int = 300) -> str:
    """Enough of a long text to know it by: its start and its end, where the model answers."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}"


def _estimates(rows: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """Each row with its estimate `key` brought to the top, as a chart reads it."""
    return [row | (row[key] or {}) for row in rows]
