"""Calibration files: safetensors, with a versioned description in the metadata."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fewstep.bands import Bands, Layout
from fewstep.corrections import Gate, Recall
from fewstep.files import StrPath, save_to
from fewstep.fitted import Calibration, Score
from fewstep.plan import Plan, Row, Weight
from fewstep.schedules import Level
from fewstep.thresholds import Clip, DynamicThreshold

FORMAT, VERSION = "fewstep-calibration", 2
TENSORS = "float32", "float16"
THRESHOLDS = {"Clip": Clip, "DynamicThreshold": DynamicThreshold}


class _Weights:
    """Scalars are written in the description; arrays as [tensor, start, shape] into a flat tensor,
    the narrower one if that loses nothing."""

    def __init__(self) -> None:
        self._arrays = {name: [np.zeros(0)] for name in TENSORS}

    def add(self, weight: Weight | None) -> Any:
        if weight is None or np.ndim(weight) == 0:
            return weight if weight is None else float(weight)
        with np.errstate(over="ignore"):
            name = "float16" if np.array_equal(weight.astype(np.float16), weight) else "float32"
        start = sum(map(len, self._arrays[name]))
        self._arrays[name].append(weight.ravel())
        return [name, start, weight.shape]

    def tensors(self) -> dict[str, np.ndarray]:
        return {name: np.concatenate(arrays).astype(name) for name, arrays in self._arrays.items()}


def save(calibration: Calibration, path: StrPath) -> None:
    weights = _Weights()
    bands = next((plan.bands for plan in calibration.plans.values() if plan.bands), None)
    axes = next((plan.axes for plan in calibration.plans.values() if plan.bands), None)
    threshold = calibration.threshold
    description = json.dumps(
        {
            "method": calibration.method,
            "shape": calibration.shape,
            "top": calibration.top,
            "evaluations": calibration.evaluations,
            "threshold": threshold and [type(threshold).__name__, dataclasses.asdict(threshold)],
            "guidance": dict(calibration.guidance),
            "layout": bands and dataclasses.asdict(bands.layout),
            "rotation": bands and weights.add(bands.rotation),
            "corner": bands and bands.corner,
            "axes": weights.add(axes),
            "plans": [
                {"score": calibration.scores[nfe]._asdict(), **_describe(plan, weights)}
                for nfe, plan in sorted(calibration.plans.items())
            ],
        },
        separators=(",", ":"),
    )
    tensors = weights.tensors()
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "description": description,
        "sha256": _checksum(description, tensors),
    }
    save_to(path, safetensors.numpy.save(tensors, metadata))


def _describe(plan: Plan, weights: _Weights) -> dict[str, Any]:
    rows = [
        {
            "level": row.level,
            "mix": [weights.add(weight) for weight in row.mix],
            "state": weights.add(row.state),
            "history": [[source, weights.add(weight)] for source, weight in row.history],
            "offset": weights.add(row.offset),
            "gate": row.gate and list(map(weights.add, row.gate)),
            "recall": row.recall and list(map(weights.add, row.recall)),
        }
        for row in plan.rows
    ]
    return {"banded": plan.bands is not None, "end": plan.end, "rows": rows}


def _checksum(description: str, tensors: dict[str, np.ndarray]) -> str:
    parts = description.encode(), *(tensors[name].tobytes() for name in TENSORS)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def load(path: StrPath) -> Calibration:
    """Read a file written by `Calibration.save`. No code is run."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no calibration file at {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a fewstep calibration.")
            if metadata.get("version") not in ("1", str(VERSION)):
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this fewstep reads "
                    f"up to version {VERSION}. Upgrade fewstep."
                )
            tensors = {name: file.get_tensor(name) for name in TENSORS}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a fewstep calibration: {error}"
        ) from error
    if metadata.get("sha256") != _checksum(metadata.get("description", ""), tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    description = json.loads(metadata["description"])
    if metadata["version"] == "1" and description["layout"]:
        height, width = description["layout"]["canvas"][2:]
        description["corner"] = (min(height, 48), min(width, 48)) if height > 1 else (1, width)
    return _calibration(description, tensors)


def _calibration(description: dict[str, Any], tensors: dict[str, np.ndarray]) -> Calibration:
    def weight(entry: Any) -> Weight:
        if not isinstance(entry, list):
            return entry
        name, start, shape = entry
        return tensors[name][start : start + np.prod(shape)].reshape(shape).astype(np.float64)

    def row(entry: dict[str, Any]) -> Row:
        mix = weight(entry["mix"][0]), weight(entry["mix"][1])
        history = tuple((source, weight(w)) for source, w in entry["history"])
        state, offset = weight(entry["state"]), weight(entry["offset"])
        gate = entry["gate"] and Gate(*map(weight, entry["gate"]))
        recall = entry["recall"] and Recall(*map(weight, entry["recall"]))
        level = Level(*entry["level"])
        return Row(level, mix, state, history, offset=offset, gate=gate, recall=recall)

    bands = None
    if layout := description["layout"]:
        fields: dict[str, Any] = {name: tuple(value) for name, value in layout.items()}
        bands = Bands(
            Layout(**fields), weight(description["rotation"]), tuple(description["corner"])
        )
    plans, scores = {}, {}
    for entry in description["plans"]:
        rows = tuple(map(row, entry["rows"]))
        fitted = (bands, weight(description["axes"])) if entry["banded"] else (None, None)
        plans[len(rows)] = Plan(rows, Level(*entry["end"]), *fitted)
        scores[len(rows)] = Score(**entry["score"])
    threshold = description["threshold"]
    return Calibration(
        description["method"],
        tuple(description["shape"]),
        Level(*description["top"]),
        plans,
        scores,
        description["evaluations"],
        threshold and THRESHOLDS[threshold[0]](**threshold[1]),
        description["guidance"],
    )
