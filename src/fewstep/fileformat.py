"""Calibration files: safetensors, with a versioned description in the metadata."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fewstep.bands import Bands, Layout
from fewstep.files import StrPath, write_atomically
from fewstep.fitted import Calibration, Score
from fewstep.plan import Plan, Row, Weight
from fewstep.schedules import Level
from fewstep.thresholds import Clip, DynamicThreshold

FORMAT, VERSION = "fewstep-calibration", 1
THRESHOLDS = {"Clip": Clip, "DynamicThreshold": DynamicThreshold}


class _Weights:
    """Scalars are written in the description; arrays as [start, shape] into one flat tensor."""

    def __init__(self) -> None:
        self.arrays = [np.zeros(0)]
        self._size = 0

    def add(self, weight: Weight | None) -> Any:
        if weight is None or np.ndim(weight) == 0:
            return weight if weight is None else float(weight)
        self.arrays.append(weight.ravel())
        self._size += weight.size
        return [self._size - weight.size, weight.shape]


def save(calibration: Calibration, path: StrPath) -> None:
    weights = _Weights()
    bands = next((plan.bands for plan in calibration.plans.values() if plan.bands), None)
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
            "plans": [
                {"score": calibration.scores[nfe]._asdict(), **_describe(plan, weights)}
                for nfe, plan in sorted(calibration.plans.items())
            ],
        },
        separators=(",", ":"),
    )
    flat = np.concatenate(weights.arrays).astype(np.float32)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "description": description,
        "sha256": _checksum(description, flat),
    }
    write_atomically(path, safetensors.numpy.save({"weights": flat}, metadata))


def _describe(plan: Plan, weights: _Weights) -> dict[str, Any]:
    rows = [
        {
            "level": row.level,
            "mix": [weights.add(weight) for weight in row.mix],
            "state": weights.add(row.state),
            "history": [[source, weights.add(weight)] for source, weight in row.history],
            "offset": weights.add(row.offset),
        }
        for row in plan.rows
    ]
    return {"banded": plan.bands is not None, "end": plan.end, "rows": rows}


def _checksum(description: str, flat: np.ndarray) -> str:
    return hashlib.sha256(description.encode() + flat.tobytes()).hexdigest()


def load(path: StrPath) -> Calibration:
    """Read a file written by `Calibration.save`. No code is run."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no calibration file at {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a fewstep calibration.")
            if metadata.get("version") != str(VERSION):
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this fewstep reads "
                    f"version {VERSION}. Upgrade fewstep."
                )
            flat = file.get_tensor("weights")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a fewstep calibration: {error}"
        ) from error
    if metadata.get("sha256") != _checksum(metadata.get("description", ""), flat):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    return _calibration(json.loads(metadata["description"]), flat.astype(np.float64))


def _calibration(description: dict[str, Any], flat: np.ndarray) -> Calibration:
    def weight(entry: Any) -> Weight:
        if not isinstance(entry, list):
            return entry
        start, shape = entry
        return flat[start : start + np.prod(shape)].reshape(shape)

    def row(entry: dict[str, Any]) -> Row:
        mix = weight(entry["mix"][0]), weight(entry["mix"][1])
        history = tuple((source, weight(w)) for source, w in entry["history"])
        state, offset = weight(entry["state"]), weight(entry["offset"])
        return Row(Level(*entry["level"]), mix, state, history, offset=offset)

    bands = None
    if layout := description["layout"]:
        fields: dict[str, Any] = {name: tuple(value) for name, value in layout.items()}
        bands = Bands(Layout(**fields), weight(description["rotation"]))
    plans, scores = {}, {}
    for entry in description["plans"]:
        rows = tuple(map(row, entry["rows"]))
        plans[len(rows)] = Plan(rows, Level(*entry["end"]), bands if entry["banded"] else None)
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
