"""Where samples go: a folder, an archive or one grid. Each knows which run it belongs to."""

import contextlib
import hashlib
import json
import math
import re
import shutil
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from fewstep.files import check_writable, replacing, write_atomically
from fewstep.pictures import image, png, tiled
from fewstep.processes import Processes

MOST_IN_GRID = 256
MANIFEST = "fewstep-run.json"
_SAMPLE = re.compile(r"\d{6,}\.(png|npy)")


class Output(ABC):
    def __init__(self, path: Path, identity: dict[str, Any], count: int) -> None:
        self.path, self.identity, self.count = path, identity, count

    @abstractmethod
    def check(self, overwrite: bool) -> None:
        """Refuse a place that cannot be written, or that holds something else. Change nothing."""

    def open(self) -> None:  # noqa: B027
        """Called by one process, before the first write."""

    def missing(self) -> list[int]:
        return list(range(self.count))

    @abstractmethod
    def write(self, index: int, sample: np.ndarray) -> None: ...

    def close(self, processes: Processes) -> None:  # noqa: B027
        """Called by every process, once all have written their samples."""

    def _check_file(self, overwrite: bool, stamp: str | None) -> None:
        check_writable(self.path)
        if self.path.exists() and not overwrite and stamp != self._stamp:
            raise ValueError(
                f"{self.path} is not this run's. Choose another --out, or --overwrite."
            )

    @property
    def _stamp(self) -> str:
        """Prompts stay out of files that get passed around."""
        return hashlib.sha256(json.dumps([self.identity, self.count]).encode()).hexdigest()


def output_for(path: Path, identity: dict[str, Any], count: int) -> Output:
    kinds = {".png": Grid, ".npz": Archive}
    if path.suffix.lower() in (".jpg", ".jpeg", ".webp", ".gif", ".mp4", ".npy", ".wav"):
        raise ValueError(f"Cannot write {path.suffix}: --out is a .png, a .npz or a folder.")
    return kinds.get(path.suffix.lower(), Folder)(path, identity, count)


class Folder(Output):
    """000000.png and so on: video as animated PNG, and anything else as .npy."""

    def _recorded(self) -> Any:
        manifest = self.path / MANIFEST
        return json.loads(manifest.read_text(encoding="utf-8")) if manifest.exists() else None

    def _samples(self) -> Sequence[Path]:
        return [file for file in self.path.glob("*") if _SAMPLE.fullmatch(file.name)]

    def check(self, overwrite: bool) -> None:
        if self.path.is_file():
            raise ValueError(f"{self.path} is a file, and samples need a folder.")
        check_writable(next(p for p in (self.path, *self.path.parents) if p.exists()) / MANIFEST)
        recorded = self._recorded()
        if recorded is None and any(not f.name.startswith(".") for f in self.path.glob("*")):
            raise ValueError(f"{self.path} holds files that fewstep did not write. Choose another.")
        if recorded not in (None, self.identity) and not overwrite:
            keys = sorted(
                k for k in {*recorded, *self.identity} if recorded.get(k) != self.identity.get(k)
            )
            raise ValueError(
                f"{self.path} holds a run with another {', '.join(keys)}. Choose another --out, or "
                "--overwrite."
            )

    def open(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        stale = [] if self._recorded() == self.identity else self._samples()
        for file in (*stale, *self.path.glob(".[0-9]*.tmp")):  # the second, left by a kill
            file.unlink()
        write_atomically(self.path / MANIFEST, json.dumps(self.identity, indent=2).encode())

    def missing(self) -> list[int]:
        done = {int(f.stem) for f in self._samples()} if self._recorded() == self.identity else ()
        return [index for index in range(self.count) if index not in done]

    def write(self, index: int, sample: np.ndarray) -> None:
        if sample.ndim in (3, 4) and sample.shape[-1] in (1, 3, 4):
            first, *rest = map(image, sample.reshape(-1, *sample.shape[-3:]))
            frames = {"save_all": True, "append_images": rest, "duration": 62} if rest else {}
            write_atomically(self.path / f"{index:06}.png", png(first, **frames))
        else:
            with replacing(self.path / f"{index:06}.npy") as file:
                np.save(file, sample)


class Archive(Output):
    """uint8 images under `arr_0`, channels last. They wait in a folder until all are there."""

    def __init__(self, path: Path, identity: dict[str, Any], count: int) -> None:
        super().__init__(path, identity, count)
        self._parts = Folder(path.with_name(f"{path.name}.partial"), identity, count)

    def _recorded(self) -> str | None:
        if not zipfile.is_zipfile(self.path):
            return None
        with zipfile.ZipFile(self.path) as archive:
            return archive.comment.decode(errors="replace")

    def check(self, overwrite: bool) -> None:
        self._check_file(overwrite, self._recorded())
        self._parts.check(overwrite)

    def open(self) -> None:
        self._parts.open()

    def missing(self) -> list[int]:
        return [] if self._recorded() == self._stamp else self._parts.missing()

    def write(self, index: int, sample: np.ndarray) -> None:
        self._parts.write(index, _still(sample))

    def close(self, processes: Processes) -> None:
        if processes.rank:
            return
        if self._recorded() != self._stamp:
            with replacing(self.path) as file, zipfile.ZipFile(file, "w") as archive:
                archive.comment = self._stamp.encode()
                with archive.open("arr_0.npy", "w", force_zip64=True) as array:
                    self._stream(array)
        shutil.rmtree(self._parts.path, ignore_errors=True)

    def _stream(self, array: Any) -> None:
        for index in range(self.count):
            pixels = np.atleast_3d(np.asarray(Image.open(self._parts.path / f"{index:06}.png")))
            if index == 0:
                header = {
                    "descr": "|u1",
                    "fortran_order": False,
                    "shape": (self.count, *pixels.shape),
                }
                np.lib.format.write_array_header_1_0(array, header)
            array.write(pixels.tobytes())


class Grid(Output):
    def __init__(self, path: Path, identity: dict[str, Any], count: int) -> None:
        if count > MOST_IN_GRID:
            raise ValueError(f"A grid holds {MOST_IN_GRID} samples at most: give --out a folder.")
        super().__init__(path, identity, count)
        self._samples: dict[int, np.ndarray] = {}

    def check(self, overwrite: bool) -> None:
        stamp = None
        with contextlib.suppress(OSError), Image.open(self.path) as existing:
            stamp = existing.info.get("fewstep")
        self._check_file(overwrite, stamp)

    def write(self, index: int, sample: np.ndarray) -> None:
        self._samples[index] = _still(sample).astype(np.float32)

    def close(self, processes: Processes) -> None:
        samples = {i: x for part in processes.gather(self._samples) for i, x in part.items()}
        if processes.rank == 0:
            pictures = np.stack([samples[index] for index in range(self.count)])
            notes = PngImagePlugin.PngInfo()
            notes.add_text("fewstep", self._stamp)
            grid = tiled(pictures, math.ceil(math.sqrt(self.count)))
            write_atomically(self.path, png(grid, pnginfo=notes))


def _still(sample: np.ndarray) -> np.ndarray:
    if sample.ndim != 3 or sample.shape[-1] not in (1, 3, 4):
        raise ValueError(f"Samples of shape {sample.shape} are not images: give --out a folder.")
    return sample
