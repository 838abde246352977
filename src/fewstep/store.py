"""Finished pieces of a long job, kept on disk so that it can resume."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from fewstep.files import StrPath, write_atomically
from fewstep.subject import Subject

Arrays = dict[str, np.ndarray]


class Store:
    """Pieces are filed under the subject's settings and its probe, so another model never gets
    them. With no folder, nothing is kept."""

    def __init__(self, folder: StrPath | None, subject: Subject) -> None:
        self.folder: Path | None = None
        if folder is None:
            return
        if isinstance(folder, bool):
            raise ValueError(f"Give a folder to keep finished work in, or None, not {folder}.")
        probe = subject.probe()
        name = _short_hash(repr((subject.describe(), probe.shape)).encode())
        settings = Path(folder).expanduser() / name
        # Compared loosely, as accelerators do not repeat to the last bit.
        for known in filter(_is_whole, sorted(settings.glob("*/probe.safetensors"))):
            stored = safetensors.numpy.load_file(known)["probe"]
            if np.linalg.norm(stored - probe) <= 1e-4 * np.linalg.norm(probe):
                self.folder = known.parent
                return
        self.folder = settings / _short_hash(probe.tobytes())
        self.folder.mkdir(parents=True, exist_ok=True)
        self.put("probe", {"probe": probe})

    def has(self, name: str) -> bool:
        return self.folder is not None and _is_whole(self.folder / f"{name}.safetensors")

    def put(self, name: str, arrays: Arrays) -> None:
        if self.folder is not None:
            arrays = {key: np.asarray(value, order="C") for key, value in arrays.items()}
            write_atomically(self.folder / f"{name}.safetensors", safetensors.numpy.save(arrays))

    def fetch(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        if self.folder is not None and self.has(name):
            return safetensors.numpy.load_file(self.folder / f"{name}.safetensors")
        arrays = compute()
        self.put(name, arrays)
        return arrays


def _is_whole(path: Path) -> bool:
    """An interrupted copy of the folder leaves pieces that are cut short."""
    try:
        with safetensors.safe_open(path, "numpy"):
            return True
    except (FileNotFoundError, safetensors.SafetensorError):
        return False


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
