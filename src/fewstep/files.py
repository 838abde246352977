"""Writing files so that a crash leaves the old one or the new one, never a part."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: StrPath, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def save_to(path: StrPath, content: bytes) -> None:
    """A result that took long to make is not lost to a `~` or a missing folder."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    check_writable(target)
    write_atomically(target, content)


def check_writable(path: Path) -> None:
    """Refuse an output file before the work is done, not after."""
    if path.is_dir():
        raise ValueError(f"Cannot write {path}: it is a folder.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {path.parent}: {error.strerror}.") from error
