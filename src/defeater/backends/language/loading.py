"""Loading a model with every choice that could move a number made explicitly."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from defeater.backends.batching import is_out_of_memory
from defeater.backends.interface import Resources
from defeater.errors import DefeaterError, InputError
from defeater.study.language import LanguageSpec


def open_model(spec: LanguageSpec, resources: Resources) -> tuple[Any, Any]:
    """The model and its tokenizer. The caller may hand over a `LanguageModel`, a bare model, or the pair."""
    given = resources.model
    if given is None:
        folder = resources.folders[spec.source]
        return _load_causal(folder, spec, resources.device), load_tokenizer(folder)
    if isinstance(given, torch.nn.Module):
        given = given, load_tokenizer(resources.folders[spec.source])
    model, tokenizer = given if isinstance(given, tuple) else (given.model, given.tokenizer)
    if dtype_name(model) != spec.dtype:
        raise InputError(
            f"the study declares {spec.dtype}, but the model that was handed over is in {dtype_name(model)}",
            f"Load it with dtype=torch.{spec.dtype}, or declare the other dtype and freeze again.",
            field="model.dtype",
        )
    return model, tokenizer


def dtype_name(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")


def load_tokenizer(folder: Path) -> Any:
    with _reading("tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Without its files, Transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError("the model comes with no tokenizer", "Save one beside it with `tokenizer.save_pretrained`.")
    return tokenizer


def load_weights(kind: Any, folder: Path, **options: Any) -> Any:
    with _reading("model"):
        model, report = kind.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"its files lack {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}",
            "They would be filled in at random. Name a model that was saved for this task.",
        )
    return model.eval()


def _load_causal(folder: Path, spec: LanguageSpec, device: str | None) -> Any:
    with _reading("model"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"a {config.model_type!r} model is not a causal language model", "Name one that is.")
    # The fused kernel cannot cap attention logits, and some architectures have no other than their own.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    fused = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_sdpa and not capped
    return load_weights(
        transformers.AutoModelForCausalLM,
        folder,
        dtype=getattr(torch, spec.dtype),
        attn_implementation=spec.attention if fused else "eager",
        device_map=device if device == "auto" else {"": _device(device)},
    )


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"there is no device {name!r} here", 'Choose "cpu", "cuda", "cuda:N" or "auto".') from error


@contextmanager
def _reading(what: str) -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except DefeaterError:
        raise
    except Exception as error:  # each file format has its own exceptions
        if is_out_of_memory(error):
            raise InputError("the model does not fit in memory", 'Use a 16-bit dtype, or device "auto".') from error
        raise InputError(
            f"the {what} could not be loaded ({str(error).partition(chr(10))[0]})",
            "Check that its files are whole and that this version of Transformers knows the architecture.",
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
