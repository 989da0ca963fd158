"""Saved files: their format version, atomic writes, and checksums."""

import io
import os
import pickle
import shutil
import struct
import uuid
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 2
FORMAT_KEY = "sb3_delayed_format"

#: follows a pickle, where ``pickle.load`` ignores it: a signature, the pickle's size and its CRC-32
TRAILER, TRAILER_SIGNATURE = struct.Struct("<4sQI"), b"SB3D"

type File = str | Path | io.BufferedIOBase


def check_version(version: int, description: str) -> None:
    """Raise a ``ValueError`` if a later release wrote the file that ``description`` names."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {description} was saved in format {version}, and this sb3_delayed reads up to format "
            f"{FORMAT_VERSION}: upgrade sb3_delayed to load it."
        )


def make_corruption_error(path: File, cause: object) -> ValueError:
    """Return the error for a file that is damaged."""
    return ValueError(f"{path} is corrupt or truncated ({cause}): restore it from a copy, or load an earlier save.")


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """
    Yield a temporary path, which replaces ``path`` if the block succeeds and is deleted if it fails.

    :param temporary_directory: where to write; by default beside ``path``. It must be on the same file system.
    """
    path = path.resolve()  # a symbolic link keeps its target
    temporary_path = (temporary_directory or path.parent) / f".{uuid.uuid4().hex}.tmp"
    for directory in (path.parent, temporary_path.parent):
        directory.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_for_saving(file: File, suffix: str) -> Iterator[Any]:
    """Open a file to write, by SB3's rules for paths. A failed or interrupted write leaves the previous file whole."""
    if not isinstance(file, (str, Path)):
        yield open_path(file, "w")
        return
    path = Path(file) if Path(file).suffix else Path(f"{Path(file)}.{suffix}")
    while path.is_dir():
        warnings.warn(f"Path '{path}' is a directory. Will save instead to {path}_2", stacklevel=4)
        path = Path(f"{path}_2")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        yield stream


@contextmanager
def open_for_loading(file: File, suffix: str) -> Iterator[Any]:
    """Open a file to read, by SB3's rules for paths. A stream that the caller passed stays open."""
    stream = open_path(file, "r", suffix=suffix)
    try:
        yield stream
    finally:
        if stream is not file:
            stream.close()


class _ChecksumWriter:
    """Counts and checksums the bytes that it forwards to ``stream``."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.size, self.checksum = stream, 0, 0

    def write(self, data: Any) -> None:
        data = pickle.PickleBuffer(data).raw()
        self.size, self.checksum = self.size + len(data), zlib.crc32(data, self.checksum)
        self.stream.write(data)


def save_pickle(file: File, value: object) -> None:
    """Write a pickle atomically, followed by its checksum."""
    with open_for_saving(file, "pkl") as stream:
        writer = _ChecksumWriter(stream)
        pickle.dump(value, writer, protocol=pickle.HIGHEST_PROTOCOL)
        stream.write(TRAILER.pack(TRAILER_SIGNATURE, writer.size, writer.checksum))


def _matches_checksum(stream: Any) -> bool:
    """Return False if the rest of ``stream`` has a trailer that it does not match. The position is restored."""
    start = stream.tell()
    size = stream.seek(0, io.SEEK_END) - start - TRAILER.size
    stream.seek(start)
    checksum = 0
    for offset in range(0, size, 2**20):
        checksum = zlib.crc32(stream.read(min(2**20, size - offset)), checksum)
    signature, saved_size, saved_checksum = TRAILER.unpack(stream.read().ljust(TRAILER.size))
    stream.seek(start)
    return (signature, saved_size) != (TRAILER_SIGNATURE, size) or saved_checksum == checksum


def load_pickle(file: File, unpickler_class: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
    """Read a pickle, after verifying its checksum if it has one."""
    with open_for_loading(file, "pkl") as stream:
        if stream.seekable() and not _matches_checksum(stream):
            raise make_corruption_error(file, "its checksum does not match")
        try:
            return unpickler_class(stream).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise make_corruption_error(file, error) from error
