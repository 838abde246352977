"""Frequency bands of a state: a DCT over its last two axes, after a rotation of its channels."""

import math
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fewstep.arrays import Array, Backend
from fewstep.schedules import Floats

RINGS = 12  # bands from the lowest frequency to the highest
MOST_GROUPS = 16  # channels beyond this many share their weights
MOST_ROTATED = 128  # channels beyond this many are not rotated
# Frequencies told apart along the longer side, which bounds a step's cost.
IMAGE_CORNER, VIDEO_CORNER = 48, 40
LONGEST_DCT = 128  # a longer sequence is transformed in blocks
MOST_OFFSETS = 1024  # coefficients with an offset of their own


@dataclass(frozen=True)
class Layout:
    """Reshaping a sample to `split` and permuting by `axes` puts it in the order of `canvas`."""

    shape: tuple[int, ...]
    split: tuple[int, ...]
    axes: tuple[int, ...]  # the channels' first; if that is 0, all are in order
    canvas: tuple[int, int, int, int]  # channels, frames, height, width

    @classmethod
    def of(cls, shape: tuple[int, ...], channel_axis: int | None = None) -> Self:
        """Channels come first unless the last axis looks more like them."""
        split = shape or (1,)
        if channel_axis is None:
            square = len(split) == 2 or split[0] == split[1 % len(split)]
            channel_axis = -1 if split[-1] < split[0] and (square or split[-1] <= 4) else 0
        if not -len(split) <= channel_axis < len(split):
            raise ValueError(f"A sample of shape {shape} has no axis {channel_axis}.")
        channel_axis %= len(split)
        others = [axis for axis in range(len(split)) if axis != channel_axis]
        *frames, height, width = [1, 1, *(split[axis] for axis in others)]
        if height == 1 and width > LONGEST_DCT:
            block = max(size for size in range(1, LONGEST_DCT + 1) if width % size == 0)
            frames, width = [*frames, width // block], block
        canvas = split[channel_axis], math.prod(frames), height, width
        return cls(shape, split, (channel_axis, *others), canvas)

    @classmethod
    def packed(cls, shape: tuple[int, ...], rows: int, columns: int) -> Self:
        """Flux's tokens: a grid of 2 x 2 patches, each flattened with its channels."""
        channels = shape[1] // 4
        split = rows, columns, channels, 2, 2
        return cls(shape, split, (2, 0, 3, 1, 4), (channels, 1, 2 * rows, 2 * columns))

    def to_canvas(self, x: Array, backend: Backend) -> Array:
        if self.axes[0]:
            x = backend.permute(x.reshape(-1, *self.split), (0, *(a + 1 for a in self.axes)))
        return x.reshape(-1, *self.canvas)

    def from_canvas(self, x: Array, backend: Backend) -> Array:
        if self.axes[0]:
            x = x.reshape(-1, *(self.split[axis] for axis in self.axes))
            back = [self.axes.index(axis) + 1 for axis in range(len(self.axes))]
            x = backend.permute(x, (0, *back))
        return x.reshape(-1, *self.shape)


@dataclass(frozen=True, eq=False)
class Bands:
    layout: Layout
    rotation: Floats | None  # rows are the principal axes of the channels, strongest first
    corner: tuple[int, int]  # the height and width of the lowest frequencies, which are told apart

    @classmethod
    def of(cls, layout: Layout, rotation: Floats | None = None) -> Self:
        """The corner ends at the same frequency along both sides, unless that leaves it thin."""
        frames, sides = layout.canvas[1], layout.canvas[2:]
        if sides[0] == 1:
            return cls(layout, rotation, sides)
        most = IMAGE_CORNER if frames == 1 else VIDEO_CORNER
        height, width = (min(n, max(round(most * n / max(sides)), most // 2)) for n in sides)
        return cls(layout, rotation, (height, width))

    @property
    def has_rest(self) -> bool:
        """Whether a last band holds all that lies outside the corner, in every channel."""
        return self.corner != self.layout.canvas[2:]

    @cached_property
    def corner_labels(self) -> np.ndarray:
        """The band of each coefficient in the corner, with shape (channels, 1, *corner)."""
        channels, _, height, width = self.layout.canvas
        rows, columns = map(np.arange, self.corner)
        frequency = np.hypot(*np.ix_(rows / height, columns / width))
        # Rings are narrow at low frequencies, where the spectrum changes fastest.
        rings = np.minimum(np.sqrt(frequency / (frequency.max() or 1)) * RINGS, RINGS - 1)
        groups = np.arange(channels) * min(channels, MOST_GROUPS) // channels
        labels = groups[:, None, None, None] * RINGS + rings.astype(int)
        return np.asarray(np.unique_inverse(labels).inverse_indices)

    def labels(self) -> np.ndarray:
        """The band of every coefficient of the canvas."""
        labels = np.full(self.layout.canvas, self.count - 1)
        labels[..., : self.corner[0], : self.corner[1]] = self.corner_labels
        return labels

    @property
    def count(self) -> int:
        return int(self.corner_labels.max()) + 1 + self.has_rest

    @cached_property
    def offset_shape(self) -> tuple[int, int, int, int]:
        """The block of lowest frequencies that offsets cover."""
        channels, (height, width) = self.layout.canvas[0], self.corner
        room = max(MOST_OFFSETS // channels, 1)
        height = min(height, math.isqrt(room))
        return min(channels, MOST_OFFSETS), 1, height, min(width, room // height)

    def corner_offset(self, offset: Floats) -> Floats:
        coefficients = np.zeros(self.corner_labels.shape)
        coefficients[: offset.shape[0], :, : offset.shape[2], : offset.shape[3]] = offset
        return coefficients

    def constants(self, backend: Backend, like: Array, whole: bool = False) -> "Constants":
        """Of the transform to the corner, or to the `whole` canvas."""
        from scipy.fft import idct

        def bound(matrix: Floats) -> Array:
            # The order that a convolution reads without a copy.
            return backend.constant(np.asfortranarray(matrix), like)

        sizes = self.layout.canvas[2:]
        rows, columns = (
            idct(np.eye(kept, size), norm="ortho") if size > 1 else None
            for kept, size in zip(sizes if whole else self.corner, sizes, strict=True)
        )
        matrices = None if columns is None else columns.T, rows, self.rotation
        forward = tuple(None if m is None else bound(m) for m in matrices)
        inverse = tuple(None if m is None else bound(m.T) for m in matrices)
        return Constants(astuple(self.layout), forward, inverse)


class Constants(NamedTuple):
    """A transform as plain data, which is all that torch.compile can hold as a constant."""

    layout: tuple[Any, ...]
    forward: tuple[Array, ...]
    inverse: tuple[Array, ...]


class Transform:
    """Orthonormal. Matrix products beat an FFT at these sizes, and every array library has them."""

    def __init__(self, constants: Constants, backend: Backend) -> None:
        layout, self._forward, self._inverse = constants
        self._layout, self._backend = Layout(*layout), backend

    def forward(self, x: Array) -> Array:
        columns, rows, rotation = self._forward
        x = self._columns(self._layout.to_canvas(x, self._backend), columns)
        return self._channels(self._rows(x, rows), rotation)

    def forward_each(self, arrays: list[Array], small: bool) -> list[Array]:
        """`small` ones go as one batch, as an operation on them costs more than a copy."""
        if not small:
            return [self.forward(x) for x in arrays]
        together = self.forward(self._backend.xp.concatenate(arrays))
        return list(together.reshape(len(arrays), -1, *together.shape[1:]))

    def inverse(self, coefficients: Array) -> Array:
        columns, rows, rotation = self._inverse
        x = self._rows(self._channels(coefficients, rotation), rows)
        return self._layout.from_canvas(self._columns(x, columns), self._backend)

    def _columns(self, x: Array, matrix: Array) -> Array:
        return x if matrix is None else self._backend.matmul(x, matrix)

    def _rows(self, x: Array, matrix: Array) -> Array:
        return x if matrix is None else self._backend.matmul(matrix, x)

    def _channels(self, x: Array, matrix: Array) -> Array:
        if matrix is None:
            return x
        if x.shape[2] == 1:
            return self._backend.matmul(matrix, x.reshape(*x.shape[:2], -1)).reshape(x.shape)
        # Frame by frame, as one frame's channels stay in the cache.
        frames = x.reshape(*x.shape[:3], -1).swapaxes(1, 2)
        return self._backend.matmul(matrix, frames).swapaxes(1, 2).reshape(x.shape)
