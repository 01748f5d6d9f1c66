"""Reading networks from verified folders, so that a damaged or partial one is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging

from defeater.backends.runtime.batching import is_out_of_memory
from defeater.errors import DefeaterError, InputError


def load_network(network: Any, folder: Path, dtype: str, device: torch.device | str, **options: Any) -> Any:
    """Transformers and diffusers fill missing tensors with random ones and only warn. "auto" spreads the layers."""
    keyword = "torch_dtype" if network.__module__.startswith("diffusers") else "dtype"
    options |= {keyword: getattr(torch, dtype), "device_map": device if device == "auto" else {"": device}}
    model, report = network.from_pretrained(folder, local_files_only=True, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{len(missing)} tensors are missing from the weights, {missing[0]} among them")
    return model.eval().requires_grad_(False)


@contextmanager
def loading(source: str) -> Iterator[None]:
    """Quietly, with any failure turned into a refusal."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except DefeaterError:
        raise
    except Exception as error:  # a damaged file fails in whatever way its reader does
        if is_out_of_memory(error):
            raise InputError(f"{source!r} does not fit in memory", 'Use a 16-bit dtype, or device "auto".') from error
        raise InputError(
            f"{source!r} could not be loaded ({type(error).__name__}: {str(error).partition(chr(10))[0]})",
            "Check that its files are whole, and that it was saved for this task.",
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_tokenizer(folder: Path, kind: Any = transformers.AutoTokenizer) -> Any:
    tokenizer = kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    # Without its files, Transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            "it comes with no tokenizer, or one with no vocabulary", "Save one there with `tokenizer.save_pretrained`."
        )
    return tokenizer
