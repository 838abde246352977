"""The few operations that fewstep needs from PyTorch, NumPy and JAX."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

Array = Any
Terms = Sequence[tuple[int, Any]]  # (slot, weight), the weight a float or an array


class Backend(ABC):
    """Written for the NumPy interface. Libraries override what they spell differently."""

    @property
    @abstractmethod
    def xp(self) -> Any: ...

    @abstractmethod
    def owns(self, x: object) -> bool:
        """Whoever holds an array has imported its library already, so this imports nothing."""

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def kind(self, x: Array) -> Hashable:
        """Arrays of one kind can share constants."""
        return type(self).__name__, x.dtype

    def is_float(self, x: Array) -> bool:
        return bool(self.xp.issubdtype(x.dtype, self.xp.floating))

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else x.astype(dtype)

    def copy(self, x: Array, dtype: Any) -> Array:
        """An array that can be written to, if the library allows that, without changing `x`."""
        return x.astype(dtype)

    def widen(self, x: Array) -> Array:
        """`x` in float32, or float64 if it is already."""
        return self.cast(x, self.xp.float32) if x.dtype.itemsize < 4 else x

    def constant(self, values: Any, like: Array) -> Array:
        return np.asarray(values, dtype=like.dtype)

    def times(self, time: float, like: Array) -> Array:
        return self.xp.full((like.shape[0],), time, dtype=like.dtype)

    def combine(self, slots: Mapping[int, Array], terms: Terms, overwrite: bool = False) -> Array:
        """The weighted sum, as a new array, or with `overwrite` perhaps in the first one."""
        total = slots[terms[0][0]] * terms[0][1]
        for slot, weight in terms[1:]:
            total += slots[slot] * weight
        return total

    def matmul(self, a: Array, b: Array) -> Array:
        if b.ndim == 2 < a.ndim:  # or there may be a small product for each leading index
            return (a.reshape(-1, b.shape[0]) @ b).reshape(*a.shape[:-1], -1)
        return a @ b

    def multiply_add(self, a: Array, b: Array, c: Array) -> Array:
        return a * b + c

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        return x.transpose(axes)

    def nth_smallest(self, rows: Array, n: int) -> tuple[Array, Array]:
        """Entries n and n + 1 of each sorted row."""
        top = self.xp.sort(self.xp.partition(rows, n, axis=1)[:, n:], axis=1)
        return top[:, 0], top[:, 1]

    def known_nonfinite(self, x: Array) -> bool:
        """Whether `x` holds NaN or infinity; False while a compiler traces it."""
        return not self.xp.isfinite(x).all()

    def gradients(self, wanted: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def gradient(self, function: Any, x: Array) -> Array:
        raise ValueError("NumPy cannot differentiate: give the gradient itself.")

    @property
    @abstractmethod
    def generator_type(self) -> Any: ...

    @abstractmethod
    def generator(self, seed: int | None, like: Array) -> Any: ...

    @abstractmethod
    def normal(self, generator: Any, shape: Sequence[int], like: Array, draw: int) -> Array: ...


class NumPy(Backend):
    @property
    def xp(self) -> Any:
        return np

    def owns(self, x: object) -> bool:
        return isinstance(x, np.ndarray)

    @property
    def generator_type(self) -> Any:
        return np.random.Generator

    def generator(self, seed: int | None, like: Array) -> Any:
        return np.random.default_rng(seed)

    def normal(self, generator: Any, shape: Sequence[int], like: Array, draw: int) -> Array:
        return generator.standard_normal(shape, dtype=like.dtype)


class Jax(Backend):
    @cached_property
    def _fused(self) -> Any:
        def total(arrays: list[Array], weights: list[Any]) -> Array:
            return Backend.combine(self, dict(enumerate(arrays)), list(enumerate(weights)))

        return sys.modules["jax"].jit(total)

    @cached_property
    def _full(self) -> Any:
        return sys.modules["jax"].jit(self.xp.full, static_argnums=(0, 2))

    @property
    def xp(self) -> Any:
        return sys.modules["jax"].numpy

    def owns(self, x: object) -> bool:
        return "jax" in sys.modules and isinstance(x, sys.modules["jax"].Array)

    def copy(self, x: Array, dtype: Any) -> Array:
        return self.cast(x, dtype)

    def constant(self, values: Any, like: Array) -> Array:
        # Under jit, a constant that was traced could not be cached.
        with sys.modules["jax"].ensure_compile_time_eval():
            return self.xp.asarray(values, dtype=like.dtype)

    def times(self, time: float, like: Array) -> Array:
        """Outside jit, the plain `full` costs more than the rest of a small step."""
        return self._full((like.shape[0],), time, like.dtype)

    def combine(self, slots: Mapping[int, Array], terms: Terms, overwrite: bool = False) -> Array:
        """Outside jit, each operation costs a dispatch and an array, so fuse them."""
        return self._fused([slots[slot] for slot, _ in terms], [weight for _, weight in terms])

    def matmul(self, a: Array, b: Array) -> Array:
        return self.xp.matmul(a, b, precision="highest")

    def nth_smallest(self, rows: Array, n: int) -> tuple[Array, Array]:
        top = sys.modules["jax"].lax.top_k(rows, rows.shape[1] - n)[0]
        return top[:, -1], top[:, -2]

    def known_nonfinite(self, x: Array) -> bool:
        return not isinstance(x, sys.modules["jax"].core.Tracer) and super().known_nonfinite(x)

    def gradient(self, function: Any, x: Array) -> Array:
        return sys.modules["jax"].grad(lambda x: function(x).sum())(x)

    @property
    def generator_type(self) -> Any:
        return sys.modules["jax"].Array

    def generator(self, seed: int | None, like: Array) -> Any:
        if seed is None:
            raise ValueError("JAX has no global random state: give a stochastic solver a seed.")
        return sys.modules["jax"].random.key(seed % 2**32)

    def normal(self, generator: Any, shape: Sequence[int], like: Array, draw: int) -> Array:
        random = sys.modules["jax"].random
        return random.normal(random.fold_in(generator, draw), shape, like.dtype)


class Torch(Backend):
    @property
    def xp(self) -> Any:
        import torch

        return torch

    def owns(self, x: object) -> bool:
        return "torch" in sys.modules and isinstance(x, self.xp.Tensor)

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x.numpy(force=True))

    def kind(self, x: Array) -> Hashable:
        return x.device, x.dtype

    def is_float(self, x: Array) -> bool:
        return bool(x.is_floating_point())

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else x.to(dtype)

    def copy(self, x: Array, dtype: Any) -> Array:
        return x.clone() if x.dtype == dtype else x.to(dtype)

    def constant(self, values: Any, like: Array) -> Array:
        # A cached inference tensor would break a later run that needs gradients.
        with self.xp.inference_mode(False):
            return self.xp.tensor(values, dtype=like.dtype, device=like.device)

    def times(self, time: float, like: Array) -> Array:
        return like.new_full((like.shape[0],), time)

    def combine(self, slots: Mapping[int, Array], terms: Terms, overwrite: bool = False) -> Array:
        """One pass over memory for each term, and none for a leading weight of 1."""
        (slot, weight), *rest = terms
        total = slots[slot]
        borrowed = not overwrite
        if not (isinstance(weight, float) and weight == 1.0 and rest):
            if borrowed:
                total, borrowed = total * weight, False
            elif rest and _scale_and_add(total, weight, slots[rest[0][0]], rest[0][1]):
                del rest[0]
            else:
                total.mul_(weight)
        for slot, weight in rest:
            if isinstance(weight, float):
                total = (total.add if borrowed else total.add_)(slots[slot], alpha=weight)
            else:
                total = (total.addcmul if borrowed else total.addcmul_)(slots[slot], weight)
            borrowed = False
        return total

    def matmul(self, a: Array, b: Array) -> Array:
        # A caller's autocast would run the product in half precision.
        device = "cpu" if a.is_cpu else a.device.type
        if self.xp.is_autocast_enabled(device):
            with self.xp.autocast(device, enabled=False):
                return self.matmul(a, b)
        if b.ndim == 2 and device == "cpu" and a.numel() >= 1024 * b.shape[0]:
            # As a convolution it runs on oneDNN, which is twice as fast as MKL on AMD processors.
            pixels = a.reshape(1, -1, 1, b.shape[0]).permute(0, 3, 1, 2)
            product = self.xp.conv2d(pixels, b.T[:, :, None, None])
            return product.permute(0, 2, 3, 1).reshape(*a.shape[:-1], -1)
        return super().matmul(a, b)

    def multiply_add(self, a: Array, b: Array, c: Array) -> Array:
        return c.addcmul(a, b)

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        return x.permute(axes)

    def nth_smallest(self, rows: Array, n: int) -> tuple[Array, Array]:
        top = rows.topk(rows.shape[1] - n, dim=1).values
        return top[:, -1], top[:, -2]

    def known_nonfinite(self, x: Array) -> bool:
        torch = self.xp
        if torch.compiler.is_compiling() or x.is_meta:
            return False
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        return not all(abs(extreme.item()) < float("inf") for extreme in x.detach().aminmax())

    def gradients(self, wanted: bool) -> AbstractContextManager[Any]:
        return nullcontext() if wanted else self.xp.no_grad()

    def gradient(self, function: Any, x: Array) -> Array:
        torch = self.xp

        def total(x: Array) -> Array:
            if not (value := function(x).sum()).requires_grad:
                raise ValueError("log_prob has no gradient in x. Is it under no_grad, or detached?")
            return value

        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return torch.func.grad(total)(x)
        # Plain autograd also serves checkpointed classifiers, such as guided-diffusion's.
        recording = torch.is_grad_enabled() and x.requires_grad
        with torch.enable_grad():
            x = x if recording else x.detach().requires_grad_()
            return torch.autograd.grad(total(x), x, create_graph=recording)[0]

    @property
    def generator_type(self) -> Any:
        return self.xp.Generator

    def generator(self, seed: int | None, like: Array) -> Any:
        return None if seed is None else self.xp.Generator(like.device).manual_seed(seed)

    def normal(self, generator: Any, shape: Sequence[int], like: Array, draw: int) -> Array:
        if generator is None:
            return self.xp.randn(shape, dtype=like.dtype, device=like.device)
        noise = self.xp.randn(shape, generator=generator, dtype=like.dtype, device=generator.device)
        return noise.to(like.device)


def _scale_and_add(a: Array, scale: Any, b: Array, weight: Any) -> bool:
    """Make `a` hold scale * a + weight * b in one pass, if that pays and is possible."""
    if a.numel() < 2**16 or not (a.is_cpu and a.is_contiguous() and b.is_contiguous()):
        return False
    if not (isinstance(scale, float) and isinstance(weight, float)):
        return False
    # The outer product is PyTorch's only element-wise operation with two factors.
    a.view(1, -1).addr_(a.new_ones(1), b.view(-1), beta=scale, alpha=weight)
    return True


NUMPY, JAX, TORCH = NumPy(), Jax(), Torch()


def backend_of(x: Array) -> Backend:
    for backend in (TORCH, NUMPY, JAX):
        if backend.owns(x):
            return backend
    raise TypeError(f"Expected a PyTorch, NumPy or JAX array, not {type(x).__name__}.")


def constant_when_compiled[F](function: F) -> F:
    """torch.compile calls `function` once, while tracing, and keeps the result.

    This is the mark that torch.compiler.assume_constant_result sets, without importing PyTorch.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
