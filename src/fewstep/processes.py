"""Sharing work between the processes of a torch.distributed group, or running alone."""

import sys
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


class Processes:
    """With no group initialised, this is a group of one. Every member makes the same calls."""

    def __init__(self) -> None:
        distributed = sys.modules.get("torch.distributed")
        self._distributed = None
        self.rank, self.count = 0, 1
        if distributed and distributed.is_available() and distributed.is_initialized():
            self._distributed = distributed
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()

    def share(self, jobs: Sequence[T]) -> Sequence[T]:
        return jobs[self.rank :: self.count]

    def gather(self, value: T) -> list[T]:
        if self._distributed is None:
            return [value]
        values = [value] * self.count
        self._distributed.all_gather_object(values, value)
        return values

    def total(self, values: Sequence[np.ndarray | float]) -> np.ndarray:
        """The sum over every process of its `values`, which may be none."""
        return np.asarray(sum(self.gather(sum(values))))
