"""The fresh noise of stochastic solvers."""

import numbers
from typing import Any

import numpy as np

from fewstep.arrays import JAX, Array, Backend

Seed = Any  # None, an int or a generator, or a list with one of these for each sample


def _key_axes(array: Array) -> int | None:
    """How many axes one JAX key takes, or None for plain integers. An old key is two uint32."""
    if not JAX.xp.issubdtype(array.dtype, np.integer):
        return 0
    return 1 if array.dtype == np.uint32 and array.shape[-1:] == (2,) else None


class NoiseSource:
    """With a seed for each sample, a sample's noise does not depend on the rest of its batch."""

    def __init__(self, seed: Seed, backend: Backend, like: Array) -> None:
        # A JAX key is an array too, but stands for a generator.
        if JAX.owns(seed) and (key_axes := _key_axes(seed)) is not None:
            seed = list(seed) if seed.ndim > key_axes else seed
        elif hasattr(seed, "tolist"):
            seed = seed.tolist()
        if isinstance(seed, list) and len(seed) == 1 < like.shape[0] and hasattr(seed[0], "device"):
            seed = seed[0]  # as diffusers reads a list of one generator
        self._each = isinstance(seed, list | tuple | range)
        if self._each and len(seed) != like.shape[0]:
            raise ValueError(f"Got {len(seed)} seeds for a batch of {like.shape[0]} samples.")
        self._backend = backend
        self._generators = [self._generator(s, like) for s in (seed if self._each else [seed])]

    def _generator(self, seed: Seed, like: Array) -> Any:
        if seed is None:
            return self._backend.generator(None, like)
        if not isinstance(seed, numbers.Integral):
            if not isinstance(seed, self._backend.generator_type):
                raise ValueError(
                    f"A seed is an int, or a generator for these arrays, not {seed!r}."
                )
            return seed
        if seed < 0:
            raise ValueError(f"A seed must not be negative, but got {seed}.")
        # Hashed, or the first draw would repeat a start noise made from the same seed.
        mixed = np.random.SeedSequence(int(seed), spawn_key=[1]).generate_state(1, np.uint64)
        return self._backend.generator(int(mixed[0]), like)

    def draw(self, like: Array, index: int) -> Array:
        backend = self._backend
        if not self._each:
            return backend.normal(self._generators[0], like.shape, like, index)
        shape = like.shape[1:]
        return backend.xp.stack([backend.normal(g, shape, like, index) for g in self._generators])
