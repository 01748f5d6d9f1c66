"""The fast path is used only after it has matched the plain one on the job at hand."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from defeater.backends.arms import for_items
from defeater.backends.batching import TooLargeError
from defeater.backends.interface import UNSTEERED, Activations, Arm, Proof, Readout
from defeater.backends.language.forest import Forest, Tree
from defeater.backends.language.prompts import Prompt, Prompter
from defeater.backends.language.questions import Sum
from defeater.backends.language.readings import Reading
from defeater.backends.language.runner import Runner
from defeater.backends.language.split import SplitPath
from defeater.backends.language.visits import alike, shape
from defeater.progress import log
from defeater.study.language import Sampling

# In nats, and for activations as a share of their norm. Batching alone moves Pythia by 0.002 in float32.
TOLERANCES = {"float64": 0.01, "float32": 0.01, "tf32": 0.1, "float16": 0.1, "bfloat16": 0.5}
_DECODED = 3


class Referee:
    def __init__(self, plain: Runner, prompter: Prompter, arithmetic: str) -> None:
        self.plain, self.prompter, self.tolerance = plain, prompter, TOLERANCES[arithmetic]
        self.fast: Runner | None = None
        self.refusal: Proof | None = None
        self.proven: dict[object, tuple[int, int]] = {}  # the shortest and longest sequence, for each kind of job

    def runner(
        self, prompts: Sequence[Prompt], arms: Sequence[Arm], readouts: Sequence[Readout], samplings: Sequence[Sampling]
    ) -> Runner:
        """The path for this job. New sites, or lengths outside those proven, are proven first."""
        shortest, longest = _lengths(prompts, samplings)
        for kind in _kinds(arms, readouts, samplings):
            low, high = self.proven.get(kind, (longest + 1, 0))
            if not low <= shortest <= longest <= high:
                self.prove(prompts, arms, readouts, samplings)
                break
        return self.plain if self.refusal or not self.fast else self.fast

    def prove(
        self, prompts: Sequence[Prompt], arms: Sequence[Arm], readouts: Sequence[Readout], samplings: Sequence[Sampling]
    ) -> Proof:
        if self.refusal:
            return self.refusal
        # A window shows only on a long prompt, and a fault in padding only beside a short one.
        sizes = [len(prompt.ids) for prompt in prompts]
        chosen = list(dict.fromkeys([int(np.argmax(sizes)), len(sizes) - 1 - int(np.argmin(sizes[::-1]))]))
        groups = {_sites(arms[group[0]]): group for group in alike(arms) if shape(arms[group[0]])}
        some = [arms[index] for group in groups.values() for index in dict.fromkeys([group[0], group[-1]])]
        few, some = [prompts[index] for index in chosen], for_items(some or [UNSTEERED], chosen)

        reading = Reading(self.prompter, few, readouts, self._continuation(few[0], samplings))
        expected = self._results(self.plain, reading, some, samplings)
        if not all(np.isfinite(result).any() for result in expected) and some[0].edits:
            return self.prove(prompts, [UNSTEERED], readouts, samplings)  # two failures would agree about nothing
        try:
            self.fast = self.fast or replace(self.plain, path=SplitPath(self.plain.sites, self.plain.device))
            found = self._results(self.fast, reading, some, samplings)
        except TooLargeError:
            raise
        except Exception as error:  # an architecture can be unusual in any way at all
            return self._stand_down(0.0, f"this model cannot be split: {str(error).partition(chr(10))[0]}")

        relative = [isinstance(readout, Activations) for readout in readouts] + [False] * 2
        difference = max(map(_gap, expected, found, relative), default=0.0)
        if any((np.isnan(one) != np.isnan(other)).any() for one, other in zip(expected, found, strict=True)):
            return self._stand_down(difference, "only one of the two paths stayed finite")
        if difference > self.tolerance:
            return self._stand_down(difference, f"the split pass differs from the plain one by {difference:.2g}")
        shortest, longest = _lengths(prompts, samplings)
        for kind in _kinds(arms, readouts, samplings):
            low, high = self.proven.get(kind, (shortest, longest))
            self.proven[kind] = min(low, shortest), max(high, longest)
        return Proof("split", difference, self.tolerance)

    def _stand_down(self, difference: float, note: str) -> Proof:
        log.warning("Running plain forward passes, which are slower, because %s.", note)
        self.fast, self.refusal = None, Proof("plain", difference, self.tolerance, note)
        return self.refusal

    def _continuation(self, prompt: Prompt, samplings: Sequence[Sampling]) -> list[Sum]:
        """An answer as long as the sampled text, which checks its far end in one pass instead of one a token."""
        length = max((sampling.tokens for sampling in samplings), default=0)
        return [[(tuple(np.resize(prompt.ids, length).tolist()), 1 / length)]] if length else []

    def _results(
        self, runner: Runner, reading: Reading, arms: Sequence[Arm], samplings: Sequence[Sampling]
    ) -> list[np.ndarray]:
        results = runner.read(reading, arms)
        if samplings:
            steps = min(_DECODED, max(sampling.tokens for sampling in samplings))
            results.append(np.concatenate([_decoded(runner, reading.trees[0], arm, steps) for arm in arms[-1:]]))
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


def _sites(arm: Arm) -> frozenset[str]:
    return frozenset(edit.site for edit in arm.edits)


def _kinds(arms: Sequence[Arm], readouts: Sequence[Readout], samplings: Sequence[Sampling]) -> set[object]:
    ends = {readout.site if isinstance(readout, Activations) else "logits" for readout in readouts}
    return {(sites, end) for sites in set(map(_sites, arms)) for end in ends | ({"text"} if samplings else set())}


def _lengths(prompts: Sequence[Prompt], samplings: Sequence[Sampling]) -> tuple[int, int]:
    sizes = [len(prompt.ids) for prompt in prompts]
    return min(sizes), max(sizes) + max((sampling.tokens for sampling in samplings), default=0)
