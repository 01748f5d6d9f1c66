"""A diffusion model, and the ways of scoring its pictures."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from defeater.study.language import Dtype
from defeater.study.section import Count, Index, OneOrMore, Sourced, Text, Texts

Side = Annotated[Count, Field(le=4096)]
Labels = Annotated[tuple[Index | Text, ...], OneOrMore]


class DiffusionSpec(Sourced):
    kind: Literal["diffusion"] = "diffusion"
    variant: Text | None = None  # which weight files: "fp16" picks `*.fp16.safetensors`
    steps: Annotated[Count, Field(le=1000)]
    height: Side | None = None  # in pixels; None: the model's own
    width: Side | None = None
    guidance: Annotated[float, Field(ge=0, strict=True)] = 0.0  # off at 1 or less
    negative_prompt: Text | None = None
    scheduler: Text | None = None  # a diffusers class, given the repository's settings; None: the repository's class
    timestep_spacing: Literal["leading", "trailing", "linspace"] | None = None
    shared_noise: StrictBool = False  # True: every prompt starts from `manual_seed(seed)`. False: each has its own
    generator: Literal["cpu", "cuda"] = "cpu"  # one seed gives other noise on each
    dtype: Dtype = "float32"
    decoder_dtype: Dtype | None = None  # None: as the stock pipeline decodes, which for SDXL in float16 is float32
    tf32: Literal["off", "convolutions", "all"] = "convolutions"  # for float32 on CUDA; the default is torch's

    @model_validator(mode="after")
    def _uses_its_negative_prompt(self) -> Self:
        if self.negative_prompt is not None and self.guidance <= 1:
            raise ValueError("`negative_prompt` has no effect unless `guidance` is above 1")
        return self


class ClipContrast(Sourced):
    """100 x (the picture's mean cosine with the target texts, minus its mean cosine with the contrast texts)."""

    kind: Literal["clip"] = "clip"
    target: Annotated[Texts, Field(min_length=1)]
    contrast: Annotated[Texts, Field(min_length=1)]
    dtype: Dtype = "float32"


class ImageClassifier(Sourced):
    """The log-odds of the target classes against the contrast classes, each given by name or number."""

    kind: Literal["image-classifier"] = "image-classifier"
    target: Annotated[Labels, Field(min_length=1)]
    contrast: Labels = ()  # none: every other class
    dtype: Dtype = "float32"


ImageMetric = ClipContrast | ImageClassifier
