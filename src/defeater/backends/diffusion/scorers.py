"""Models that read pictures: a CLIP contrast, or an image classifier's log-odds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from defeater.backends.diffusion.memo import Memo, split_rows
from defeater.backends.diffusion.preprocessing import Preprocessing
from defeater.backends.runtime.weights import load_network, load_tokenizer, loading
from defeater.errors import InputError, blaming, nearest
from defeater.study.diffusion import ClipContrast, ImageClassifier

_TEXT_BYTES = 1 << 26


class Scorer(ABC):
    """One set of weights, which serves every metric that names it."""

    def __init__(self, loader: Any, folder: Path, dtype: str, size: tuple[int, int], device: torch.device) -> None:
        self.model, self._dtype = load_network(loader, folder, dtype, device), getattr(torch, dtype)
        processor = AutoImageProcessor.from_pretrained(
            folder, backend="pil", local_files_only=True, trust_remote_code=False
        )
        self.prepare = Preprocessing(processor, size, device)

    def read(self, pictures: Tensor, stock: bool = False) -> Tensor:
        """`[row, feature]` in float32, and all NaN where the picture or any feature is not finite."""
        prepared = self.prepare.stock(pictures) if stock else self.prepare(pictures)
        features = self._features(prepared.to(self._dtype)).float()
        sound = pictures.flatten(1).isfinite().all(1) & features.isfinite().all(1)
        return features.where(sound[:, None], torch.nan)

    @abstractmethod
    def score(self, features: Tensor, metric: Any) -> Tensor: ...

    @abstractmethod
    def check(self, metric: Any) -> None: ...

    @abstractmethod
    def _features(self, prepared: Tensor) -> Tensor: ...


class Clip(Scorer):
    def __init__(self, folder: Path, dtype: str, size: tuple[int, int], device: torch.device) -> None:
        super().__init__(transformers.CLIPModel, folder, dtype, size, device)
        self.tokenizer = load_tokenizer(folder, transformers.CLIPTokenizer)
        self.context = self.model.config.text_config.max_position_embeddings
        self._memo, self._device = Memo(_TEXT_BYTES), device

    def score(self, features: Tensor, metric: ClipContrast) -> Tensor:
        return _percent(features, self._embed(metric.target).mean(0) - self._embed(metric.contrast).mean(0))

    def subject(self, features: Tensor, prompts: Sequence[str]) -> Tensor:
        return _percent(features, self._embed(prompts))

    def check(self, metric: ClipContrast) -> None:
        for text in (*metric.target, *metric.contrast):
            refuse_overlong(self.tokenizer, self.context, text, f"the text {text[:40]!r}")
        if sorted(metric.target) == sorted(metric.contrast):
            raise InputError("the target and the contrast are the same, so every score is 0", "Change one of them.")

    def _features(self, prepared: Tensor) -> Tensor:
        return self.model.get_image_features(pixel_values=prepared).pooler_output

    def _embed(self, texts: Sequence[str]) -> Tensor:
        def compute(new: list[str]) -> list[Tensor]:
            tokens = self.tokenizer(new, padding=True, padding_side="right", return_tensors="pt").to(self._device)
            return split_rows(normalize(self.model.get_text_features(**tokens).pooler_output.float(), dim=-1))

        return torch.stack(self._memo.fetch("text", texts, compute))


class Classifier(Scorer):
    def __init__(self, folder: Path, dtype: str, size: tuple[int, int], device: torch.device) -> None:
        super().__init__(transformers.AutoModelForImageClassification, folder, dtype, size, device)
        self._classes: dict[ImageClassifier, tuple[list[int], list[int]]] = {}

    def score(self, features: Tensor, metric: ImageClassifier) -> Tensor:
        target, contrast = self._classes[metric]
        return features[:, target].logsumexp(1) - features[:, contrast].logsumexp(1)

    def check(self, metric: ImageClassifier) -> None:
        if metric in self._classes:
            return
        target = set(map(self._number, metric.target))
        contrast = set(map(self._number, metric.contrast)) or set(self.model.config.id2label) - target
        if target & contrast or not contrast:
            raise InputError(
                "the target and the contrast must be two sets of classes with none in common",
                "Leave at least one class out of the target, and name none twice.",
            )
        self._classes[metric] = sorted(target), sorted(contrast)

    def _features(self, prepared: Tensor) -> Tensor:
        return self.model(pixel_values=prepared).logits

    def _number(self, label: int | str) -> int:
        """ImageNet's labels are lists of synonyms, any of which will do if it names one class."""
        names = {number: {name, *name.split(", ")} for number, name in self.model.config.id2label.items()}
        found = [number for number, synonyms in names.items() if label == number or label in synonyms]
        if len(found) > 1:
            raise InputError(f"{label!r} names the classes {found}", "Give the number of the one that you mean.")
        if not found:
            raise InputError(
                f"the classifier has no class {label!r}",
                f"{nearest(str(label), set().union(*names.values()))}Give a name, or a number below {len(names)}.",
            )
        return found[0]


def load_scorer(
    metric: ClipContrast | ImageClassifier, folder: Path, size: tuple[int, int], device: torch.device
) -> Scorer:
    with blaming(field="metric.source"), loading(metric.source):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder, local_files_only=True)
        if "auto_map" in settings:
            raise InputError("this scorer needs its repository's code, which is never run", "Choose another scorer.")
        if isinstance(metric, ImageClassifier):
            return Classifier(folder, metric.dtype, size, device)
        if settings.get("model_type") != "clip":
            raise InputError("this is not a CLIP model", 'For a classifier, set kind = "image-classifier".')
        return Clip(folder, metric.dtype, size, device)


def refuse_overlong(tokenizer: Any, context: int, text: str, name: str) -> None:
    if (count := len(tokenizer(text, verbose=False).input_ids)) > context:
        raise InputError(f"{name} has {count} tokens, and the text encoder reads only {context}", "Shorten it.")


def _percent(features: Tensor, texts: Tensor) -> Tensor:
    # Not a matrix product, which TF32 would round. A zero embedding has no cosine and gives NaN.
    return 100 * (features * texts).sum(1) / features.norm(dim=1)
