"""The fast path is used only after it has matched the plain one on the job at hand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from defeater.backends.arms import for_items
from defeater.backends.interface import UNSTEERED, Activations, Arm, Proof
from defeater.backends.language.fast.split import SplitPath
from defeater.backends.language.forest import Forest, Tree
from defeater.backends.language.prompts import Prompter
from defeater.backends.language.readings import Reading
from defeater.backends.language.runner import Runner
from defeater.backends.runtime.batching import TooLargeError
from defeater.progress import log

# In nats, and for activations as a share of their norm. Batching alone moves Pythia by 0.002 in float32.
TOLERANCES = {"float64": 0.01, "float32": 0.01, "tf32": 0.1, "float16": 0.1, "bfloat16": 0.5}
_DECODED = 3


@dataclass(frozen=True)
class Job:
    reading: Reading
    arms: Sequence[Arm]
    sampled: int = 0  # the most tokens that are sampled after a prompt

    @cached_property
    def lengths(self) -> np.ndarray:
        """By item: its longest sequence."""
        asked = zip(self.reading.trees, self.reading.questions, strict=True)
        return np.array([len(tree.prompt.ids) + max(questions.longest, self.sampled) for tree, questions in asked])

    @cached_property
    def by_sites(self) -> dict[frozenset[str], list[Arm]]:
        groups: dict[frozenset[str], list[Arm]] = {}
        for arm in self.arms:
            groups.setdefault(frozenset(edit.site for edit in arm.edits), []).append(arm)
        return groups

    def routes(self) -> list[tuple[frozenset[str], str]]:
        """From which edited sites to which kind of result."""
        ends = [one.site if isinstance(one, Activations) else "logits" for one in self.reading.readouts]
        return [(sites, end) for sites in self.by_sites for end in {*ends, *["text"][: self.sampled]}]


class Referee:
    def __init__(self, plain: Runner, prompter: Prompter, arithmetic: str) -> None:
        self.plain, self.prompter, self.tolerance = plain, prompter, TOLERANCES[arithmetic]
        self.fast: Runner | None = None
        self.refusal: Proof | None = None
        self.proven: dict[object, range] = {}  # by route: the lengths of sequence

    def runner(self, job: Job) -> Runner:
        """The path for this job. New routes, and lengths outside those proven, are proven first."""
        spans = [self.proven.get(route, range(0)) for route in job.routes()]
        extremes = int(job.lengths.min()), int(job.lengths.max())
        unproven = not self.refusal and any(length not in span for span in spans for length in extremes)
        if unproven and (proof := self.prove(job)).path == "plain":
            log.warning("Running the plain forward pass: %s", proof.note)
        return self.fast or self.plain

    def prove(self, job: Job) -> Proof:
        if self.refusal:
            return self.refusal
        few = self._few(job)
        expected = _results(self.plain, few)
        if not all(np.isfinite(result).any() for result in expected) and any(job.by_sites):
            return self.prove(replace(job, arms=[UNSTEERED]))  # two failures would agree about nothing
        try:
            fast = self.fast or replace(self.plain, path=SplitPath(self.plain.sites, self.plain.device))
            found = _results(fast, few)
        except TooLargeError:
            raise
        except Exception as error:  # an architecture can be unusual in any way at all
            return self._stand_down(0.0, f"this model cannot be split ({str(error).partition(chr(10))[0]:.200})")

        relative = [isinstance(readout, Activations) for readout in few.reading.readouts] + [False] * 2
        difference = max(map(_gap, expected, found, relative), default=0.0)
        if any((np.isnan(one) != np.isnan(other)).any() for one, other in zip(expected, found, strict=True)):
            return self._stand_down(difference, "only one of the two paths stayed finite")
        if difference > self.tolerance:
            return self._stand_down(difference, f"the split pass differs from it by {difference:.2g}")
        self.fast = fast
        for route in job.routes():
            known = self.proven.get(route, range(0))
            lengths = [*job.lengths.tolist(), *known[:1], *known[-1:]]
            self.proven[route] = range(min(lengths), max(lengths) + 1)
        return Proof("split", difference, self.tolerance)

    def _few(self, job: Job) -> Job:
        # A window shows only on a long item, and a fault in padding only beside a short one.
        order = np.argsort(job.lengths, kind="stable").tolist()
        items = list(dict.fromkeys([order[-1], order[0]]))
        arms = [arm for sites, same in job.by_sites.items() if sites for arm in dict.fromkeys([same[0], same[-1]])]
        prompts = [job.reading.trees[index].prompt for index in items]
        # An answer as long as the sampled text checks its far end in one pass, instead of one pass a token.
        reply = tuple(np.resize(prompts[0].ids, job.sampled).tolist())
        reading = Reading(self.prompter, prompts, job.reading.readouts, [[(reply, 1 / len(reply))]] if reply else [])
        return Job(reading, for_items(arms or [UNSTEERED], items), job.sampled)

    def _stand_down(self, difference: float, note: str) -> Proof:
        self.fast, self.refusal = None, Proof("plain", difference, self.tolerance, note)
        return self.refusal


def _results(runner: Runner, job: Job) -> list[np.ndarray]:
    results = runner.read(job.reading, job.arms)
    if job.sampled:
        results.append(_decoded(runner, job.reading.trees[0], job.arms[-1], min(_DECODED, job.sampled)))
    return results


def _decoded(runner: Runner, tree: Tree, arm: Arm, steps: int) -> np.ndarray:
    """Log-probabilities along a fixed continuation. Sampled text could differ by a rounding error alone."""
    ids, seen = tree.prompt.ids, []

    def choose(logits: Tensor, step: int) -> Tensor | None:
        seen.append(logits.log_softmax(-1)[0, 0, 0, list(ids[:8])].cpu().numpy())
        return None if step + 1 == steps else torch.full((1, 1, 1), ids[step % len(ids)], device=logits.device)

    forest = Forest([Tree(tree.prompt, tree.index, reads=[len(ids) - 1])])
    runner.path.prepare(forest, [arm], sampling=True).sample([arm], 1, steps, choose)
    return np.array(seen)


def _gap(expected: np.ndarray, found: np.ndarray, relative: bool) -> float:
    gaps = np.abs(expected - found)
    if relative:
        gaps = np.linalg.norm(gaps, axis=-1) / np.linalg.norm(expected, axis=-1).clip(min=1e-6)
    return float(gaps[np.isfinite(gaps)].max(initial=0))
