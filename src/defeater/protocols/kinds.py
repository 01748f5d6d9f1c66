"""What each kind of study offers, and the judge that run and verify share."""

from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any, Protocol, TextIO, cast

from defeater.errors import InputError
from defeater.protocols.running.bench import Bench
from defeater.protocols.running.session import Session
from defeater.record.lock import LOCK
from defeater.record.record import Record
from defeater.rules.verdict import Halt, Verdict
from defeater.study.item import Item

PROTOCOL_VERSION = 1


class Kind(Protocol):
    """The package `protocols.<kind>`. Importing it, `judge` and `export` leave torch alone."""

    def check(self, bench: Bench, items: dict[str, list[Item]], binding: bool) -> Any:
        """Refuse what cannot be run, and return `bench.study` with every default written out.

        A pilot or an exploratory run is not `binding`, and may be too small ever to pass.
        """

    def conduct(self, session: Session) -> None:
        """Record every step that is not yet on record, or raise `Halt` where the protocol stops."""

    def judge(self, record: Record) -> Verdict: ...

    def export(self, record: Record, stream: TextIO) -> None:
        """The held-out measurements, as CSV."""


def kind(name: str) -> Kind:
    return cast(Kind, import_module(f"defeater.protocols.{name}"))


def conduct(session: Session) -> None:
    with suppress(Halt):  # the judge meets the same halt, and reports it
        kind(session.record.study.kind).conduct(session)


def judge(record: Record) -> Verdict:
    """The verdict that the stored measurements give, with what the lock says of its standing."""
    lock = record.lock
    if lock.protocol > PROTOCOL_VERSION:
        raise InputError(f"its protocol, {lock.protocol}, is newer than this release", "Upgrade defeater.", LOCK)
    verdict = kind(record.study.kind).judge(record)
    reused = lock.amendment and lock.amendment.reused_items
    standing = {"preregistered": not (reused or lock.exploratory), "exploratory": bool(lock.exploratory)}
    details = {"kind": record.study.kind, "claim": record.study.claim} | standing | verdict.details
    return replace(verdict, notes=standing_notes(record) + verdict.notes, details=details)


def standing_notes(record: Record) -> list[str]:
    """How far a run falls short of its first lock, if at all."""
    lock, notes = record.lock, []
    if lock.exploratory:
        notes.append(f"Exploratory ({'; '.join(lock.exploratory)}): it does not bear on the study's verdict.")
    reused = lock.amendment.reused_items if lock.amendment else 0
    if lock.amendment:
        seen = (
            "after held-out items had been seen"
            if lock.amendment.held_out_seen
            else "before any held-out item was seen"
        )
        notes.append(f"Amended {seen} (lock {record.generation}): {lock.amendment.reason}")
    if reused:
        notes.append(
            f"Not preregistered: {reused} of these held-out items had been measured before this lock was written."
        )
    return notes
