"""A grid of arms, items and seeds, stored in chunks of items."""

import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from defeater.record.record import Record, Step


@dataclass(frozen=True)
class Measurement:
    arms: list[str]
    items: list[str]
    seeds: list[int]
    # By readout, each starting [arm, item, seed]. An exhibit is text, or the path of a picture within the study.
    values: dict[str, np.ndarray]

    def of(self, readout: str, arm: str) -> np.ndarray:
        return self.values[readout][self.arms.index(arm)]


def read_measurement(record: Record, name: str) -> Measurement:
    chunks = [record.read(f"{name}.0")]
    chunks += [record.read(f"{name}.{number}") for number in range(1, chunks[0]["chunks"])]

    def joined(readout: str) -> np.ndarray:
        parts = [chunk[readout] for chunk in chunks]
        return np.concatenate([np.array(part, object) if isinstance(part, list) else part for part in parts], axis=1)

    values = {readout: joined(readout) for readout in chunks[0]["readouts"]}
    return Measurement(
        chunks[0]["arms"], [item for chunk in chunks for item in chunk["items"]], chunks[0]["seeds"], values
    )


def is_measured(record: Record, name: str) -> bool:
    return record.has(f"{name}.0")


def proofs(record: Record) -> list[dict[str, Any]]:
    """How the fast path compared with the plain one, at the start of each kind of measurement."""
    firsts = (record.read(entry.name) for entry in record.entries if entry.name.endswith(".0"))
    return [chunk["proof"] for chunk in firsts if "proof" in chunk]


def weakest_proof(record: Record) -> dict[str, Any]:
    return max(proofs(record), key=lambda proof: (proof["path"] == "plain", proof["difference"] or 0))


def packed(values: Mapping[str, np.ndarray], folder: str) -> Step:
    """Numbers stay arrays, text goes into the step's JSON, and each picture becomes a file in `folder`."""
    step: dict[str, Any] = {"readouts": list(values)}
    for readout, array in values.items():
        if array.dtype == np.uint8:
            cells = list(np.ndindex(array.shape[:3]))
            names = [f"arm{arm}-item{item}-seed{seed}.png" for arm, item, seed in cells]
            step |= dict(zip(names, _pngs([array[cell] for cell in cells]), strict=True))
            step[readout] = np.reshape([f"{folder}/{name}" for name in names], array.shape[:3]).tolist()
        else:
            step[readout] = array.tolist() if array.dtype.kind in "OU" else array
    return step


def _pngs(pictures: Sequence[np.ndarray]) -> list[bytes]:
    from PIL import Image

    def encode(picture: np.ndarray) -> bytes:
        Image.fromarray(picture).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue()

    with ThreadPoolExecutor() as threads:
        return list(threads.map(encode, pictures))
