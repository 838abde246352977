"""States as flat rows of coefficients sorted by band, and the sums that a fit needs of them."""

import itertools
from collections.abc import Sequence

import numpy as np

from fewstep.arrays import NUMPY
from fewstep.bands import MOST_ROTATED, Bands, Layout, Transform
from fewstep.calibration.regression import principal_axes
from fewstep.processes import Processes
from fewstep.schedules import Floats

BLOCK = 2**16  # numbers converted to float64 at once, few enough to stay in the cache


def principal_bands(layout: Layout, samples: Sequence[np.ndarray], processes: Processes) -> Bands:
    channels = layout.canvas[0]
    if not 1 < channels <= MOST_ROTATED:
        return Bands.of(layout)
    rows = [np.moveaxis(layout.to_canvas(x, NUMPY), 1, 0).reshape(channels, -1) for x in samples]
    return Bands.of(layout, principal_axes(rows, processes))


class Space:
    def __init__(self, bands: Bands, processes: Processes) -> None:
        self.bands, self.processes = bands, processes
        self._transform = Transform(
            bands.constants(NUMPY, np.zeros(0, np.float32), whole=True), NUMPY
        )
        canvas = bands.layout.canvas
        labels = bands.labels().ravel()
        self._order = np.argsort(labels, kind="stable")
        self._back = np.argsort(self._order)
        self.labels = labels[self._order]
        self._starts = np.searchsorted(self.labels, range(bands.count))
        self._spans = list(itertools.pairwise([*self._starts, labels.size]))
        # The columns that offsets cover: one row for each frame, all sharing their values.
        channels, _, height, width = bands.offset_shape
        block = self._back.reshape(canvas)[:channels, :, :height, :width]
        self.low = np.moveaxis(block, 1, 0).reshape(canvas[1], -1)

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._transform.forward(x).reshape(len(x), -1).take(self._order, axis=1))

    def inverse(self, rows: np.ndarray) -> np.ndarray:
        coefficients = rows.take(self._back, axis=1).reshape(-1, *self.bands.layout.canvas)
        return np.asarray(self._transform.inverse(coefficients))

    def band_products(self, a: np.ndarray, b: np.ndarray) -> Floats:
        products: np.ndarray = np.einsum("nc,nc->c", a, b)
        return np.add.reduceat(products, self._starts, dtype=np.float64)

    def means(self, stacks: Sequence[np.ndarray], weights: Sequence[Floats]) -> Floats:
        """Of each array in a stack, over its samples, in the columns that offsets cover."""
        pairs = zip(stacks, weights, strict=True)
        sums = [np.einsum("n,knfc->kc", w, stack[:, :, self.low]) for stack, w in pairs]
        count = self.processes.total([w.sum() for w in weights]) * len(self.low)
        return np.asarray(self.processes.total(sums) / count)

    def gram(
        self, stacks: Sequence[np.ndarray], weights: Sequence[Floats], means: Floats
    ) -> Floats:
        """Inner products between the arrays of a stack in each band, summed over samples,
        once `means` are taken off.

        Each stack is (arrays, samples, coefficients). Sums are in float64, as successive
        predictions are nearly collinear and the fit lives on their differences.
        """
        size = len(means)
        gram, centre = np.zeros((self.bands.count, size, size)), np.zeros((size, self.labels.size))
        centre[:, self.low] = means[:, None]
        for stack, weight in zip(stacks, weights, strict=True):
            root = np.sqrt(weight)[:, None]
            width = max(BLOCK // (size * len(weight)), 16)
            for band, (first, last) in enumerate(self._spans):
                for start in range(first, last, width):
                    columns = slice(start, min(start + width, last))
                    block = stack[:, :, columns] - centre[:, None, columns]
                    block *= root
                    flat = block.reshape(size, -1)
                    gram[band] += flat @ flat.T
        return self.processes.total([gram])
