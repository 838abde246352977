"""Where the tokens of a pipeline's packed latents lie in the picture."""

from dataclasses import replace
from typing import Any

from fewstep.bands import Layout


def packs_tokens(pipe: Any, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and hasattr(pipe, "_pack_latents")


def token_layout(pipe: Any, shape: tuple[int, ...], height: int, width: int) -> Layout:
    """For a picture of this many pixels. Tokens that do not tile it are taken as a sequence."""
    tokens, channels = shape
    if hasattr(pipe, "transformer_spatial_patch_size"):  # LTX: frame by frame, row by row
        side = pipe.vae_spatial_compression_ratio * pipe.transformer_spatial_patch_size
        rows, columns = height // side, width // side
        if rows * columns and tokens % (rows * columns) == 0:
            video = tokens // (rows * columns), rows, columns, channels
            return replace(Layout.of(video, channel_axis=-1), shape=shape)
    else:
        side = 2 * getattr(pipe, "vae_scale_factor", 1)
        rows, columns = height // side, width // side
        if rows * columns == tokens and channels % 4 == 0:
            return Layout.packed(shape, rows, columns)
    return Layout.of(shape, channel_axis=-1)
