"""Telling one set of PyTorch weights from another, without copying them off their device."""

import hashlib
from collections.abc import Iterable
from typing import Any

from fewstep.arrays import TORCH


def weights_checksum(parts: Iterable[Any]) -> str:
    """Of those `parts` that are modules. Sums of bits are exact, so any device gives the same."""
    sums = []
    for part in parts:
        for tensor in part.state_dict().values() if hasattr(part, "state_dict") else ():
            if TORCH.owns(tensor) and not tensor.is_meta:  # offloaded weights cannot be read
                torch = TORCH.xp
                bits = torch.int16 if tensor.element_size() > 1 else torch.uint8
                sums.append(int(tensor.flatten().contiguous().view(bits).sum()))
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]
