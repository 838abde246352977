"""Calling any diffusers pipeline on a batch of seeds."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fewstep.conditions import count_conditions, digest, picked
from fewstep.weights_checksum import weights_checksum


class PipelineCall:
    """A pipeline with its arguments.

    `prompts` are texts, or labels for a class-conditional pipeline. `cond` holds any other
    arguments that have an entry for each sample, such as `prompt_embeds`.
    """

    def __init__(
        self,
        pipe: Any,
        prompts: Sequence[Any] | None = None,
        cond: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        self.pipe, self.arguments = pipe, arguments
        name, self._parameters = type(pipe).__name__, inspect.signature(pipe.__call__).parameters
        if not isinstance(cond, Mapping | None):
            raise ValueError(
                "For a pipeline, give texts or labels as prompts. cond is a dict of its other "
                "arguments that have an entry for each sample."
            )
        self.cond = dict(cond or {})
        prompts = arguments.pop("prompt", prompts)
        if prompts is not None:
            prompts = [prompts] if isinstance(prompts, str) else list(prompts)
            if "class_labels" in self._parameters:
                self.cond["class_labels"] = [_label(pipe, prompt) for prompt in prompts]
            else:
                self.cond["prompt"] = prompts
        encoded = [key for key in arguments if "_embeds" in key or "attention_mask" in key]
        self.cond |= {key: arguments.pop(key) for key in encoded}
        if arguments.get("negative_prompt") is not None and self.cond:
            negative = arguments.pop("negative_prompt")
            shared = isinstance(negative, str)
            self.cond["negative_prompt"] = (
                [negative] * count_conditions(self.cond) if shared else negative
            )
        for key in (*arguments, *self.cond):
            if key not in self._parameters:
                raise ValueError(f"{name} takes no {key.replace('_', ' ')}.")
            if key in (
                "generator",
                "num_inference_steps",
                "latents",
                "num_images_per_prompt",
                "eta",
            ):
                raise ValueError(f"fewstep sets {key} itself: leave it out.")
        if not self.cond and "batch_size" not in self._parameters:
            raise ValueError(f"{name} needs prompts.")
        for key, parameter in self._parameters.items():
            required = (
                parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
            )
            if required and key not in (*arguments, *self.cond):
                raise ValueError(f"{name} needs {key}.")
        self.conditions = count_conditions(self.cond or None)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that all samples share, defaults included."""
        defaults = {name: parameter.default for name, parameter in self._parameters.items()}
        return defaults | self.arguments

    def describe(self) -> str:
        weights = weights_checksum(self.pipe.components.values())
        return repr((type(self.pipe).__name__, weights, digest(self.cond), digest(self.arguments)))

    def __call__(
        self, scheduler: Any, nfe: int, seeds: Sequence[int], rows: list[int]
    ) -> np.ndarray:
        """The decoded samples, for these seeds and rows of the conditions."""
        shell = copy.copy(self.pipe)  # so that the user's pipeline is never changed
        shell.scheduler = scheduler
        shell.set_progress_bar_config(disable=True)
        arguments = self.arguments | picked(self.cond, rows)
        if not self.cond:
            arguments["batch_size"] = len(seeds)
        if "output_type" in self._parameters:
            arguments["output_type"] = "np"
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return np.asarray(shell(num_inference_steps=nfe, generator=generators, **arguments)[0])


def _label(pipe: Any, prompt: Any) -> int:
    if isinstance(prompt, str) and not prompt.isdecimal():
        if prompt not in pipe.labels:
            raise ValueError(f"This pipeline takes class numbers or names, and has no {prompt!r}.")
        return int(pipe.labels[prompt])
    classes = pipe.transformer.config.num_embeds_ada_norm
    if not 0 <= int(prompt) < classes:
        raise ValueError(f"This pipeline's classes run from 0 to {classes - 1}, not {prompt}.")
    return int(prompt)
