"""A shard's tensors are saved in the background, by global row, so that any layout can load them."""

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from distlm.errors import DistlmError, Diverged
from distlm.model.features.ngrams import NGRAMS, packed
from distlm.model.parameter import Parameter
from distlm.model.stored import StoredNetwork
from distlm.parallel.ownership import positions_in
from distlm.step.exchange import Pending
from distlm.step.shard import Shard
from distlm.store.folder import Folder
from distlm.store.tensors import Piece, cut_rows, write_piece

Part = tuple[Tensor, Callable[[Tensor], Piece]]
"""A part is some rows, which training may later change, and a function that stores them."""
_LOG_DECAY, _FLOAT_NGRAMS = "training.log_decay", f"training.{NGRAMS}"


class Writer:
    """A writer copies parts for a thread to store, and waits for that thread when its buffer is full."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._room, self._held_bytes = threading.Condition(), 0
        self._jobs: dict[str, list[Future[Piece]]] = {}
        self._fault: Exception | None = None

    def start(self, job: str, parts: Iterable[Part], buffer_bytes: int) -> None:
        self._jobs[job] = []
        for values, store in parts:
            with self._room:
                while self._held_bytes and self._held_bytes + values.nbytes > buffer_bytes:
                    self._room.wait()
                self._held_bytes += values.nbytes
            # NumPy copies, because an older glibc cannot reuse the aligned blocks that torch frees.
            copy = torch.from_numpy(values.cpu().numpy().copy())
            self._jobs[job].append(self._thread.submit(self._store, copy, store))

    def pieces(self, job: str, wait: bool) -> list[Piece] | None:
        """Return a job's pieces, or None until all are stored. Asking for a job forgets the earlier ones."""
        while (oldest := next(iter(self._jobs))) != job:
            del self._jobs[oldest]
        if wait or all(each.done() for each in self._jobs[job]):
            return [each.result() for each in self._jobs[job]]
        return None

    def _store(self, values: Tensor, store: Callable[[Tensor], Piece]) -> Piece:
        try:
            if self._fault:
                raise self._fault
            return store(values)
        except Exception as error:
            self._fault = error
            raise
        finally:
            with self._room:
                self._held_bytes -= values.nbytes
                self._room.notify()


def parts(shard: Shard, folder: Folder, prefix: str, resumable: bool, pending: Pending) -> Iterator[Part]:
    """Yield this worker's share of the weights to save and, if `resumable`, of the optimiser's state."""
    for name, rows, read in _tensors(shard, resumable, pending):
        if name == NGRAMS and shard.config.model.fast:  # One piece can be mapped. A resume needs the floats.
            blocks = cut_rows(len(rows), read(slice(1)).nbytes)
            whole = torch.cat([packed(_finite(name, read(block))) for block in blocks])
            yield whole, partial(write_piece, folder, prefix, name, rows, mappable=True)
            if not resumable:
                continue
            name = _FLOAT_NGRAMS
        for block in cut_rows(len(rows), read(slice(1)).nbytes):
            is_sparse = NGRAMS in name.split(".")[:2]
            store = partial(write_piece, folder, prefix, name, rows[block], sparse=is_sparse)
            yield _finite(name, read(block).detach()), store


def _finite(name: str, values: Tensor) -> Tensor:
    if not torch.isfinite(torch.stack(values.aminmax())).all():
        raise Diverged(f"the weights ({name}) are not finite")
    return values


def _tensors(
    shard: Shard, resumable: bool, pending: Pending
) -> Iterator[tuple[str, range, Callable[[slice], Tensor]]]:
    for parameter in (parameter for parameter in shard.parameters if parameter.rows):
        if saves := _is_first_copy(shard, parameter):
            yield parameter.name, parameter.rows, parameter.read
        if parameter.updater is not None:  # Only that data shard has the moments.
            saves = shard.mesh.vocab.rank == 0
        for name, tensor in _training_tensors(parameter) if saves and resumable else ():
            yield name, parameter.rows, tensor.__getitem__
        if saves and parameter in pending:
            (positions, gradients), held = pending[parameter], parameter.rows
            name, numbers = f"{_pending(parameter)}{held.start}", held.start + held.step * positions
            yield f"{name}.rows", range(len(numbers)), torch.from_numpy(numbers).__getitem__
            yield f"{name}.gradients", range(len(numbers)), gradients.__getitem__
    if _is_first_copy(shard, shard.output.table) and (rows := shard.output.table.rows):
        yield "output.words", rows, torch.from_numpy(shard.order.words_of(rows)).__getitem__
    if resumable and shard.mesh.vocab.rank == shard.mesh.data.rank == 0:
        log_decay = torch.tensor([shard.parameters[0].log_decay], dtype=torch.float64)
        yield _LOG_DECAY, range(1), log_decay.__getitem__


def _is_first_copy(shard: Shard, parameter: Parameter) -> bool:
    """Return whether this worker is the first of those that hold the same rows of a parameter."""
    first_shard = parameter.ownership.shards.size > 1 or shard.mesh.vocab.rank == 0
    return first_shard and (parameter.ownership.owners.size > 1 or shard.mesh.data.rank == 0)


def copy_digests(shard: Shard) -> dict[tuple[str, range], int]:
    """Return a checksum of each parameter's rows that other workers hold too, and must hold alike."""
    workers = shard.mesh.vocab.size * shard.mesh.data.size
    return {
        (each.name, each.rows): zlib.crc32(each.value.detach().cpu().numpy().data)
        for each in shard.parameters
        if each.ownership.shards.size * each.ownership.owners.size < workers and each.rows
    }


def compare_copies(digests_by_rank: list[dict[tuple[str, range], int]]) -> None:
    """Check that workers with copies of a weight still agree, since only the first copy is stored."""
    first: dict[tuple[str, range], tuple[int, int]] = {}
    for rank, digests in enumerate(digests_by_rank):
        for (name, rows), digest in digests.items():
            if (other := first.setdefault((name, rows), (rank, digest)))[1] != digest:
                raise DistlmError(
                    f"workers {other[0]} and {rank} have different copies of {name}, so nothing was saved. "
                    "A node may have faulty memory, or another architecture than the rest; "
                    "run the same command again to resume from the last checkpoint"
                )


def load(shard: Shard, stored: StoredNetwork, resume: bool) -> None:
    """Read this worker's share of the weights and, to `resume`, of the optimiser's state."""
    for parameter in shard.parameters:
        if resume or parameter.name != NGRAMS:  # A new run's first epoch would empty that table.
            is_packed = parameter.name == NGRAMS and stored.config.fast
            stored.read_into(_FLOAT_NGRAMS if is_packed else parameter.name, parameter.rows, parameter.value)
        for name, tensor in _training_tensors(parameter) if resume else ():
            stored.read_into(name, parameter.rows, tensor)
    if resume:
        log_decay = stored.read(_LOG_DECAY, 1, dtype=torch.float64).item()
        for parameter in shard.parameters:
            parameter.log_decay = log_decay


def load_pending(shard: Shard, stored: StoredNetwork) -> Pending:
    """Read the pending gradients on this worker's rows, from the lists of whichever workers saved them."""
    lengths = {piece["tensor"]: piece["stop"] for piece in stored.manifest["pieces"]}
    pending = {}
    for table in shard.parameters:
        found = []
        for name, length in lengths.items():
            if name.startswith(_pending(table)) and name.endswith(".rows"):
                positions = positions_in(table.rows, stored.read(name, length, dtype=torch.int64).numpy())
                if (is_held := positions >= 0).any():
                    of_gradients = name.removesuffix("rows") + "gradients"
                    gradients = stored.read(of_gradients, length, table.value.shape[1])
                    found.append((positions[is_held], gradients[torch.from_numpy(is_held)]))
        if found:
            lists, tensors = zip(*found, strict=True)
            pending[table] = np.concatenate(lists), torch.cat(tensors)
    return pending


def _pending(table: Parameter) -> str:
    return f"training.{table.name}.pending."


def _training_tensors(parameter: Parameter) -> Iterator[tuple[str, Tensor]]:
    for name, moment in parameter.moments.items():
        yield f"training.{parameter.name}.{name}", moment
    if parameter.anchor is not None:
        yield f"training.{parameter.name}.anchor", parameter.anchor
    if parameter.marker is not None:
        # Applying the deferred decay rounds the values, so an exact resume also needs the undecayed rows.
        yield f"training.{parameter.name}.undecayed", parameter.value
        yield f"training.{parameter.name}.marker", parameter.marker
