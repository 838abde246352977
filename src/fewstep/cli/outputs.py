"""Where samples go: a folder, an archive or one grid. Each knows which run it belongs to."""

import contextlib
import hashlib
import json
import math
import re
import shutil
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from fewstep.files import check_writable, replacing, write_atomically
from fewstep.pictures import image, png, tiled
from fewstep.processes import Processes

MOST_IN_GRID = 256
MANIFEST = "fewstep-run.json"
_SAMPLE = re.compile(r"([0-9]{6}|[1-9][0-9]{6})\.(png|npy)")


class Output(ABC):
    def __init__(self, path: Path, count: int) -> None:
        """Refuses a place that cannot be written."""
        self.path, self.count = path, count
        self.identity: dict[str, Any] = {}
        self._check_place()

    def _check_place(self) -> None:
        check_writable(self.path)

    def claim(self, identity: dict[str, Any], overwrite: bool) -> None:
        """Refuse a place that holds another run. Nothing is changed yet."""
        self.identity, self._overwrite = identity, overwrite
        if not overwrite and (other := self._other_run()):
            raise ValueError(f"{self.path} {other}. Choose another --out, or --overwrite.")

    def _other_run(self) -> str | None:
        ours = not self.path.exists() or self._finished()
        return None if ours else "was not written by this run"

    @abstractmethod
    def _recorded(self) -> Any:
        """The mark of the run that wrote here, if there is one."""

    def open(self) -> None:  # noqa: B027
        """Called by one process, before the first write."""

    def missing(self) -> list[int]:
        return list(range(self.count))

    @abstractmethod
    def write(self, index: int, sample: np.ndarray) -> None: ...

    def close(self, processes: Processes) -> None:  # noqa: B027
        """Called by every process, once all have written their samples."""

    @property
    def _stamp(self) -> str:
        return self._stamp_of(self.identity)

    def _stamp_of(self, identity: dict[str, Any]) -> str:
        """Prompts stay out of files that get passed around."""
        return hashlib.sha256(json.dumps([identity, self.count]).encode()).hexdigest()

    def _finished(self) -> bool:
        """By this run. 0.1.0 did not describe the model's parts."""
        earlier = {key: value for key, value in self.identity.items() if key != "parts"}
        return self._recorded() in (self._stamp, self._stamp_of(earlier))


def output_for(path: Path, count: int) -> Output:
    suffix = path.suffix.lower()
    if (
        suffix not in (".png", ".npz")
        and re.fullmatch(r"\.[a-z]\w{1,3}", suffix)
        and not path.is_dir()
    ):
        raise ValueError(f"Cannot write {path.suffix}: --out is a .png, a .npz or a folder.")
    return {".png": Grid, ".npz": Archive}.get(suffix, Folder)(path, count)


class Folder(Output):
    """000000.png and so on: video as animated PNG, and anything else as .npy."""

    def _manifest(self) -> dict[str, Any] | None:
        file = self.path / MANIFEST
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} is damaged ({error}). Choose another --out.") from error

    def _recorded(self) -> Any:
        if (manifest := self._manifest()) is None:
            return None
        manifest.pop("count", None)
        # Manifests from 0.1.0 do not describe the model's parts.
        return {key: self.identity[key] for key in self.identity.keys() & {"parts"}} | manifest

    def _numbered(self) -> dict[Path, int]:
        return {f: int(f.stem) for f in self.path.glob("*") if _SAMPLE.fullmatch(f.name)}

    def _extent(self) -> int:
        """Higher numbers are not fewstep's: people name their own files by the date."""
        if (manifest := self._manifest()) is None:
            return 0
        if "count" in manifest:
            return int(manifest["count"])
        extent = 0  # 0.1.0 recorded no count, and a kill left gaps of a few batches
        for number in sorted(self._numbered().values()):
            extent = number + 1 if number < extent + 10_000 else extent
        return extent

    def _check_place(self) -> None:
        if self.path.is_file():
            raise ValueError(f"{self.path} is a file, and samples need a folder.")
        check_writable(next(p for p in (self.path, *self.path.parents) if p.exists()) / MANIFEST)
        if self._manifest() is None and any(f.name[0] != "." for f in self.path.glob("*")):
            raise ValueError(f"{self.path} holds files that fewstep did not write. Choose another.")
        if not (added := range(self._extent(), self.count)):
            return  # without listing a folder of millions
        for file, number in self._numbered().items():
            if number in added:
                raise ValueError(f"fewstep did not write {file}, and needs that name. Move it.")

    def _other_run(self) -> str | None:
        recorded = self._recorded() or self.identity
        changed = [
            key for key in recorded | self.identity if recorded.get(key) != self.identity.get(key)
        ]
        return f"holds a run that differs in its {', '.join(changed)}" if changed else None

    def open(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        same, extent = self._recorded() == self.identity, self._extent()
        kept = 0 if not same else self.count if self._overwrite else extent
        for file, number in self._numbered().items():
            if kept <= number < extent:
                file.unlink()
        for file in self.path.glob(".[0-9]*.tmp"):  # left by a kill
            file.unlink()
        manifest = self.identity | {"count": max(kept, self.count)}
        write_atomically(self.path / MANIFEST, json.dumps(manifest, indent=2).encode())

    def missing(self) -> list[int]:
        done = set(self._numbered().values()) if self._recorded() == self.identity else ()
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

    def __init__(self, path: Path, count: int) -> None:
        super().__init__(path, count)
        self._parts = Folder(path.with_name(f"{path.name}.partial"), count)

    def _recorded(self) -> str | None:
        if not zipfile.is_zipfile(self.path):
            return None
        with zipfile.ZipFile(self.path) as archive:
            return archive.comment.decode(errors="replace")

    def claim(self, identity: dict[str, Any], overwrite: bool) -> None:
        super().claim(identity, overwrite)
        self._parts.claim(identity, overwrite)

    def open(self) -> None:
        self._parts.open()

    def missing(self) -> list[int]:
        return [] if self._finished() else self._parts.missing()

    def write(self, index: int, sample: np.ndarray) -> None:
        self._parts.write(index, _still(sample))

    def close(self, processes: Processes) -> None:
        if processes.rank:
            return
        if not self._finished():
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
    def __init__(self, path: Path, count: int) -> None:
        if count > MOST_IN_GRID:
            raise ValueError(f"A grid holds {MOST_IN_GRID} samples at most: give --out a folder.")
        super().__init__(path, count)
        self._samples: dict[int, np.ndarray] = {}

    def _recorded(self) -> Any:
        with contextlib.suppress(OSError), Image.open(self.path) as existing:
            return existing.info.get("fewstep")
        return None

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
