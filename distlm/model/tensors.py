"""Named tensors, stored as checksummed safetensors pieces in global row coordinates."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypedDict

import safetensors.torch
import torch
from torch import Tensor

from distlm.errors import DamagedError, DistlmError
from distlm.storage import Folder

PIECE_BYTES = 16 * 2**20


class Piece(TypedDict):
    """Rows `start` to `stop` of a tensor, in a file named relative to the manifest."""

    tensor: str
    start: int
    stop: int
    file: str
    sha256: str


def cut_rows(name: str, rows: range, read: Callable[[slice], Tensor]) -> Iterator[tuple[range, Tensor]]:
    """`rows` of a tensor, a piece at a time. `read` gives them, counting from the first of them."""
    step = max(1, PIECE_BYTES // read(slice(1)).nbytes)
    for offset in range(0, len(rows), step):
        values = read(slice(offset, offset + step)).detach()
        if not torch.isfinite(torch.stack(values.aminmax())).all():
            raise NotFiniteError(f"the weights ({name}) are not finite")
        yield rows[offset : offset + step], values


def write_piece(folder: Folder, prefix: str, name: str, rows: range, values: Tensor) -> Piece:
    content = safetensors.torch.save({name: values.contiguous()})
    file = f"{prefix}{name}-{rows.start:09}.safetensors"
    folder.put(file, content)
    digest = hashlib.sha256(content).hexdigest()
    return {"tensor": name, "start": rows.start, "stop": rows.stop, "file": file, "sha256": digest}


def read_rows(folder: Folder, pieces: Iterable[Piece], name: str, rows: range, out: Tensor) -> Tensor:
    """Fill `out` with `rows` of a tensor, reading only the pieces that hold them."""
    filled = 0
    for piece in pieces:
        start, stop = max(rows.start, piece["start"]), min(rows.stop, piece["stop"])
        if piece["tensor"] == name and start < stop:
            values = safetensors.torch.load(_verified(folder, piece))[name]
            out[start - rows.start : stop - rows.start] = values[
                start - piece["start"] : stop - piece["start"]
            ]
            filled += stop - start
    if filled != len(rows):
        raise DamagedError(f"{folder} is damaged: it lacks rows of {name}")
    return out


class NotFiniteError(DistlmError):
    """Weights that have overflowed are never stored."""


def _verified(folder: Folder, piece: Piece) -> bytes:
    try:
        content = folder.get(piece["file"])
    except FileNotFoundError as error:
        raise DamagedError(f"{folder / piece['file']} is missing") from error
    if hashlib.sha256(content).hexdigest() != piece["sha256"]:
        raise DamagedError(f"{folder / piece['file']} is damaged: its checksum does not match")
    return content
