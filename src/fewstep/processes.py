"""Sharing work between the processes of a torch.distributed group, or running alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Processes:
    """The default group, or a group of one. Every member makes the same calls."""

    def __init__(self, distributed: bool = False) -> None:
        self._distributed: Any = None
        self.rank, self.count = 0, 1
        if distributed:
            import torch.distributed as group

            self._distributed = group
            self.rank, self.count = group.get_rank(), group.get_world_size()

    def share[T](self, jobs: Sequence[T]) -> Sequence[T]:
        return jobs[self.rank :: self.count]

    def gather[T](self, value: T) -> list[T]:
        if self._distributed is None:
            return [value]
        values = [value] * self.count
        self._distributed.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        self.gather(None)

    def total(self, values: Sequence[np.ndarray | float]) -> np.ndarray:
        """The sum over every process of its `values`, which may be none."""
        return np.asarray(sum(self.gather(sum(values))))
