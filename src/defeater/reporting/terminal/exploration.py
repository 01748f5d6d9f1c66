"""Candidates and patching scans in the terminal."""

from collections.abc import Sequence

from rich.text import Text

from defeater.protocols.search.exploration import Exploration
from defeater.protocols.search.patching import Scan
from defeater.protocols.search.profiles import Example, Profile
from defeater.protocols.search.selection import Candidate
from defeater.reporting.terminal.parts import grid, say
from defeater.reporting.text import literal, number

_EXAMPLES = 3


def show_exploration(found: Exploration) -> None:
    say(literal(f"Exploratory: {found.items} {found.split} items. No test item was read.", "bold"))
    if found.scan:
        _show_scan(found.scan)
        return
    ranked = "" if found.evidence == "named" else f", ranked by {found.evidence}"
    say(literal(f"Latents at {found.site}{ranked}. The SAE leaves {number(found.unexplained)} unexplained."), "")
    for index, candidate in enumerate(found.candidates):
        _show_candidate(candidate, found.promoted[index] if found.promoted else ())
    if found.paste:
        say(literal("For study.toml, beside the feature's label:", "dim"))
        print(found.paste)  # never wrapped, so that it can be pasted


def _show_candidate(one: Profile, promoted: Sequence[str]) -> None:
    figures = f"active on {one.density:.2%}"
    if isinstance(one, Candidate):
        figures = f"correlation {one.correlation:.2f}, difference {number(one.difference)}, {figures}"
    say(Text.assemble((f"latent {one.latent}", "bold"), "  ", figures))
    table = grid("", "", "")
    table.show_header = False
    table.add_row("fires on", "", literal(", ".join(f"{token!r} x{count}" for token, count in one.tokens)))
    if promoted:
        table.add_row("promotes", "", literal(", ".join(map(repr, promoted))))
    for name, examples in ("top", one.top), ("middle", one.middle):
        for index, example in enumerate(examples[:_EXAMPLES]):
            table.add_row("" if index else name, number(example.activation), _marked(example))
    say(table, indent=2)
    say()


def _marked(example: Example) -> Text:
    return Text.assemble(literal(example.before), literal(f"[{example.token}]", "bold"), literal(example.after))


def _show_scan(scan: Scan) -> None:
    say(f"The share of a gap of {number(scan.gap)} that one patch closes, over {scan.pairs} pairs:", "")
    headers = tuple(map(str, scan.positions))
    table = grid("site", *headers, numeric=headers)
    table.add_row("", *(literal(token, "dim") for token in scan.tokens))
    for site, shares in zip(scan.sites, scan.shares, strict=True):
        table.add_row(
            literal(site), *(Text(f"{share:z.2f}", "bold" if abs(share) >= 0.2 else "dim") for share in shares)
        )
    say(table)
