"""Store named tensors as checksummed safetensors pieces, in global row coordinates."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, DTypeLike

from distlm.errors import DamagedError
from distlm.store.digests import sha256_of
from distlm.store.filesystems import Result
from distlm.store.folder import Folder
from distlm.store.manifests import Piece as Piece

PIECE_BYTES = 16 * 2**20

_TYPES = {"I8": "i1", "I32": "<i4", "I64": "<i8", "F32": "<f4", "F64": "<f8"}
_ALIGNMENT = 64
_IS_STORED = "is_stored"


def cut_rows(rows: int, row_bytes: int) -> list[slice]:
    """Divide rows into pieces. A tensor without rows still gets one, which records its type."""
    step = max(1, PIECE_BYTES // max(row_bytes, 1))
    return [slice(start, start + step) for start in range(0, max(rows, 1), step)]


def write_piece(
    folder: Folder,
    prefix: str,
    name: str,
    rows: range,
    values: ArrayLike,
    sparse: bool = False,
    mappable: bool = False,
) -> Piece:
    """A `sparse` piece leaves out the rows that are all zeros, and has a mask of the others."""
    tensors = {name: np.ascontiguousarray(values)}
    if mappable:  # Its rows then start at a cache line.
        array, file = tensors[name], f"{prefix}{name}-{rows.start:09}.safetensors"
        piece = write_whole(folder, name, array.dtype, array.shape, partial(iter, [array]), file)
        return piece | {"start": rows.start, "stop": rows.stop, "step": rows.step}
    if sparse:
        is_stored = np.count_nonzero(tensors[name].reshape(len(rows), -1), axis=1) > 0
        tensors = {name: tensors[name][is_stored], _IS_STORED: is_stored}
    content = safetensors.numpy.save(tensors)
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


def write_whole(
    folder: Folder,
    name: str,
    dtype: DTypeLike,
    shape: tuple[int, ...],
    parts: Callable[[], Iterable[np.ndarray]],
    file: str = "",
) -> Piece:
    """Store a tensor of any size as one piece, which can be mapped. `parts` yields its rows in order."""
    kind, size = np.dtype(dtype), math.prod(shape) * np.dtype(dtype).itemsize
    about = {"dtype": f"{kind.kind.upper()}{8 * kind.itemsize}", "shape": shape, "data_offsets": [0, size]}
    header = json.dumps({name: about}).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    piece = Piece(tensor=name, start=0, stop=shape[0], file=file or f"{name}-{0:09}.safetensors", sha256="")

    def chunks() -> Iterator[Any]:
        digest, left = hashlib.sha256(start := len(header).to_bytes(8, "little") + header), size
        yield start
        for part in parts():
            digest.update(content := np.ascontiguousarray(part, kind).reshape(-1).view(np.uint8).data)
            left -= len(content)
            yield content
        assert not left, f"{name} does not have the shape {shape}"
        piece["sha256"] = digest.hexdigest()

    folder.put_chunks(piece["file"], chunks)
    return piece


def write_mappable(folder: Folder, arrays: Mapping[str, np.ndarray]) -> list[Piece]:
    return [
        write_whole(folder, name, array.dtype, array.shape, partial(iter, [array]))
        for name, array in arrays.items()
    ]


def map_piece(folder: Folder, piece: Piece) -> np.ndarray:
    """Return a read-only view of a piece. A large local one is read only the first time, to verify it."""
    content = _content(folder, piece, folder.mapped)
    known = folder.is_local and _content(folder, piece, lambda name: sha256_of(folder / name))
    if known != piece["sha256"]:
        _verify(folder, piece, content)
    try:
        start = 8 + int.from_bytes(content[:8], "little")
        about = json.loads(bytes(content[8 : min(start, PIECE_BYTES)]))[piece["tensor"]]
        values = np.frombuffer(content, _TYPES[about["dtype"]], offset=start)
        return values.reshape(
            len(range(piece["start"], piece["stop"], piece.get("step", 1))), *about["shape"][1:]
        )
    except (LookupError, TypeError, ValueError) as error:
        raise DamagedError(f"{folder / piece['file']} is damaged: it is cut short or altered") from error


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
    tensors = safetensors.numpy.load(verified_content(folder, piece))
    stored = tensors[piece["tensor"]]
    if _IS_STORED not in tensors:
        return stored
    values = np.zeros((len(tensors[_IS_STORED]), *stored.shape[1:]), stored.dtype)
    values[tensors[_IS_STORED]] = stored
    return values


def verified_content(folder: Folder, piece: Piece) -> bytes:
    content = _content(folder, piece, folder.get)
    _verify(folder, piece, content)
    return content


def _content(folder: Folder, piece: Piece, read: Callable[[str], Result]) -> Result:
    try:
        return read(piece["file"])
    except FileNotFoundError as error:
        raise DamagedError(f"{folder / piece['file']} is missing") from error


def _verify(folder: Folder, piece: Piece, content: bytes | memoryview) -> None:
    if hashlib.sha256(content).hexdigest() != piece["sha256"]:
        raise DamagedError(f"{folder / piece['file']} is damaged: its checksum does not match")
