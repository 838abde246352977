"""From the shared options to a pipeline and its arguments."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from fewstep.processes import Processes


def read_prompts(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8. ({error})") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8. (It holds NUL bytes.)")
    prompts = [line.strip() for line in text.split("\n") if line.strip()]
    if not prompts:
        raise ValueError(f"{path} holds no prompts.")
    return prompts


@dataclass
class ModelOptions:
    model: str
    prompt: tuple[str, ...]
    prompt_file: Path | None
    negative_prompt: str | None
    guidance: float | None
    size: tuple[int, int] | None
    frames: int | None
    seed: int
    batch_size: int | None
    device: str | None
    dtype: str

    def inputs(self) -> dict[str, Any]:
        """The given arguments of the pipeline's call. Ask once: the prompts may be in a pipe."""
        if self.guidance is not None and not math.isfinite(self.guidance):
            raise ValueError(f"--guidance must be a finite number, not {self.guidance}.")
        width, height = self.size or (None, None)
        prompts = [*self.prompt, *(read_prompts(self.prompt_file) if self.prompt_file else ())]
        for text in (*self.prompt, self.negative_prompt or ""):
            if re.search("[\ud800-\udfff]", text):  # how Python keeps undecodable bytes
                raise ValueError(f"The prompt {text!a} is not UTF-8 text.")
        given = {
            "prompts": prompts or None,
            "negative_prompt": self.negative_prompt,
            "guidance_scale": self.guidance,
            "width": width,
            "height": height,
            "num_frames": self.frames,
        }
        return {name: value for name, value in given.items() if value is not None}

    def binding(self) -> list[str]:
        """The options that a calibration holds its user to, as they are typed."""
        size = self.size and "{}x{}".format(*self.size)
        given = {"--guidance": self.guidance, "--size": size, "--frames": self.frames}
        return [str(word) for pair in given.items() if pair[1] is not None for word in pair]

    def _device(self) -> torch.device:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        try:
            device = torch.device(self.device or accelerator or "cpu")
            if device.type == "cuda" and device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.zeros(1, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise ValueError(f"Cannot use device {self.device!r}: {reason}") from error
        return device

    def pipeline(self) -> Any:
        import diffusers

        import fewstep.scheduler  # noqa: F401  (a pipeline saved with it loads only then)

        device = self._device()
        diffusers.utils.logging.disable_progress_bar()
        try:
            pipe = diffusers.DiffusionPipeline.from_pretrained(
                self.model, dtype=getattr(torch, self.dtype), trust_remote_code=False
            )
        except (OSError, ValueError, AttributeError) as error:  # the last for an unknown class
            reason = str(error).strip().splitlines()[0]
            raise ValueError(
                f"Cannot load {self.model!r} as a diffusers pipeline, from a folder or from the "
                f"Hugging Face Hub: {reason}"
            ) from error
        if not hasattr(pipe, "scheduler"):
            raise ValueError(f"{type(pipe).__name__} has no scheduler for fewstep to replace.")
        if self.dtype == "bfloat16" and type(pipe).__name__ in ("DDPMPipeline", "DDIMPipeline"):
            raise ValueError(f"{type(pipe).__name__} cannot return bfloat16: use float16.")
        return pipe.to(device)


@contextmanager
def launched_processes() -> Iterator[Processes]:
    """The group that torchrun started, or this process alone."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes()
        return
    # diffusers imports this module, whose default arguments hold on to a group that exists by then.
    # The group's threads would outlive its destruction, and can abort the process as it exits.
    import_module("torch.distributed.nn")
    # Only small sums travel, so Gloo serves every device. A process may wait long for its peers.
    torch.distributed.init_process_group("gloo", timeout=timedelta(days=1))
    try:
        yield Processes(distributed=True)
    finally:
        torch.distributed.destroy_process_group()
