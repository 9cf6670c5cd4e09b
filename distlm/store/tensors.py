"""Store named tensors as checksummed safetensors pieces, in global row coordinates."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NotRequired, TypedDict

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

from distlm.errors import DamagedError, DistlmError
from distlm.store.folder import Folder

PIECE_BYTES = 16 * 2**20


class Piece(TypedDict):
    """A piece holds the rows range(start, stop, step) of a tensor, in a file relative to the manifest."""

    tensor: str
    start: int
    stop: int
    step: NotRequired[int]
    file: str
    sha256: str


class NotFiniteError(DistlmError):
    """The weights have overflowed, so they must not be stored."""


def cut_rows(rows: int, row_bytes: int) -> list[slice]:
    """Divide rows into pieces. A tensor without rows still gets one, which records its type."""
    step = max(1, PIECE_BYTES // max(row_bytes, 1))
    return [slice(start, start + step) for start in range(0, max(rows, 1), step)]


def write_piece(folder: Folder, prefix: str, name: str, rows: range, values: ArrayLike) -> Piece:
    content = safetensors.numpy.save({name: np.ascontiguousarray(values)})
    file = f"{prefix}{name}-{rows.start:09}.safetensors"
    folder.put(file, content)
    digest = hashlib.sha256(content).hexdigest()
    piece = Piece(tensor=name, start=rows.start, stop=rows.stop, file=file, sha256=digest)
    if rows.step > 1:
        piece["step"] = rows.step
    return piece


def write_arrays(folder: Folder, arrays: Mapping[str, np.ndarray]) -> list[Piece]:
    return [
        write_piece(folder, "", name, range(len(array))[block], array[block])
        for name, array in arrays.items()
        for block in cut_rows(len(array), array[:1].nbytes)
    ]


def read_rows(
    folder: Folder, pieces: Iterable[Piece], name: str, rows: range
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield `rows` of a tensor as (slice within `rows`, values), reading only the pieces with any."""
    filled = 0
    for piece in pieces:
        held = range(piece["start"], piece["stop"], piece.get("step", 1))
        if piece["tensor"] == name and (common := _intersection(rows, held)):
            yield _slice_of(rows, common), read_piece(folder, piece)[_slice_of(held, common)]
            filled += len(common)
    if filled != len(rows):
        raise DamagedError(f"{folder} is damaged: it lacks rows of {name}")


def _intersection(first: range, second: range) -> range:
    later = first[max(0, -((first.start - second.start) // first.step)) :]
    start = next((row for row in later[: second.step] if row in second), None)
    if start is None:
        return range(0)
    return range(start, min(first.stop, second.stop), math.lcm(first.step, second.step))


def _slice_of(whole: range, part: range) -> slice:
    return slice(whole.index(part[0]), whole.index(part[-1]) + 1, part.step // whole.step)


def read_piece(folder: Folder, piece: Piece) -> np.ndarray:
    return safetensors.numpy.load(verified_content(folder, piece))[piece["tensor"]]


def verified_content(folder: Folder, piece: Piece) -> bytes:
    try:
        content = folder.get(piece["file"])
    except FileNotFoundError as error:
        raise DamagedError(f"{folder / piece['file']} is missing") from error
    if hashlib.sha256(content).hexdigest() != piece["sha256"]:
        raise DamagedError(f"{folder / piece['file']} is damaged: its checksum does not match")
    return content
