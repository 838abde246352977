"""What a pipeline gives to `step`, and expects back."""

from collections.abc import Iterator
from typing import Any

import torch

from fewstep.arrays import TORCH
from fewstep.executor import Run


def without_variance(output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
    """A model with learned variance returns it as a second set of channels."""
    if output.shape != sample.shape and output.ndim > 1 and output.shape[1] == 2 * sample.shape[1]:
        return output[:, : sample.shape[1]]
    return output


class StepOutput(tuple[torch.Tensor, ...]):
    """(prev_sample, pred_original_sample). Few callers read the second, so it is made on demand."""

    inputs: tuple[Run, int, torch.Tensor, torch.Tensor, int]

    @property
    def prev_sample(self) -> torch.Tensor:
        return tuple.__getitem__(self, 0)

    @property
    def pred_original_sample(self) -> torch.Tensor:
        run, index, x, output, edits = self.inputs
        if edits != _edits(x):
            raise RuntimeError("Read pred_original_sample before writing to the step's sample.")
        data: torch.Tensor = run.data_prediction(index, x, TORCH.cast(output, x.dtype))
        return data.to(output.dtype)

    def __getitem__(self, key: Any) -> Any:
        if key in (0, "prev_sample"):
            return self.prev_sample
        return getattr(self, key) if isinstance(key, str) else (*self,)[key]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((self.prev_sample, self.pred_original_sample))

    def __len__(self) -> int:
        return 2


def _edits(x: torch.Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or x.is_inference() else x._version


def step_output(after: torch.Tensor, run: Run, x: torch.Tensor, output: torch.Tensor) -> StepOutput:
    result = StepOutput((TORCH.cast(after, output.dtype),))
    result.inputs = run, run.index - 1, x, output, _edits(x)
    return result
