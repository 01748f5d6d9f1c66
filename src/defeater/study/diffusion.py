"""A diffusion model, and the ways of scoring its pictures."""

from typing import Literal

from defeater.study.section import Count, Sourced, Text, Texts


class DiffusionSpec(Sourced):
    kind: Literal["diffusion"] = "diffusion"
    steps: Count


class ClipContrast(Sourced):
    kind: Literal["clip"] = "clip"
    target: Texts
    contrast: Texts


class ImageClassifier(Sourced):
    kind: Literal["image-classifier"] = "image-classifier"
    label: Text


ImageMetric = ClipContrast | ImageClassifier
