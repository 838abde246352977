"""Arrays between 0 and 1, channels last, as images."""

import io
from typing import Any

import numpy as np
from PIL import Image


def to_bytes(pictures: np.ndarray) -> np.ndarray:
    return np.asarray((pictures.clip(0, 1) * 255).round().astype(np.uint8))


def image(picture: np.ndarray) -> Image.Image:
    pixels = to_bytes(picture)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def tiled(pictures: np.ndarray, columns: int) -> Image.Image:
    count, height, width, channels = pictures.shape
    padded = np.pad(pictures, [(0, -count % columns), (0, 0), (0, 0), (0, 0)], constant_values=1)
    rows = padded.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return image(rows.reshape(-1, columns * width, channels))


def png(picture: Image.Image, **options: Any) -> bytes:
    content = io.BytesIO()
    picture.save(content, "PNG", **options)
    return content.getvalue()
