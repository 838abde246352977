"""A scheduler's solver and grid, as JSON."""

import dataclasses
from pathlib import Path
from typing import Any

from fewstep.fileformat import load
from fewstep.fitted import Calibration
from fewstep.grids import GRIDS
from fewstep.solvers import SOLVERS

CALIBRATION_FILE = "calibration.safetensors"
# Options for loading a network, which people pass to its scheduler too.
FOR_WEIGHTS = (
    *("dtype", "torch_dtype", "variant", "use_safetensors", "low_cpu_mem_usage", "device_map"),
    *("trust_remote_code", "resume_download", "use_auth_token"),
)
_CLASSES: dict[str, dict[str, type]] = {
    "solver": {type(solver).__name__: type(solver) for solver in SOLVERS.values()},
    "grid": {type(grid).__name__: type(grid) for grid in GRIDS.values()},
}


@dataclasses.dataclass(frozen=True)
class Held:
    """An object in a config. A stock scheduler that inherits the config saves it by `to_dict`."""

    value: Any

    def to_dict(self) -> str:
        return repr(self.value)


def held(value: Any) -> Any:
    return value if isinstance(value, str | tuple | None) else Held(value)


def encode(value: Any) -> Any:
    value = value.value if isinstance(value, Held) else value
    if isinstance(value, Calibration):
        return {"file": CALIBRATION_FILE}
    if hasattr(value, "tolist"):
        return value.tolist()
    if not any(type(value) in classes.values() for classes in _CLASSES.values()):
        raise TypeError(f"A scheduler with a {type(value).__name__} cannot be saved.")
    return {"class": type(value).__name__, **dataclasses.asdict(value)}


def decode(kind: str, value: Any, folder: Path | None = None) -> Any:
    if isinstance(value, Held):
        return value.value
    if not isinstance(value, dict):
        return value
    if "file" not in value:
        fields = {name: field for name, field in value.items() if name != "class"}
        return _CLASSES[kind][value["class"]](**fields)
    if folder is None:
        raise ValueError("This config has a calibration in a file beside it: use from_pretrained.")
    return load(folder / CALIBRATION_FILE)
