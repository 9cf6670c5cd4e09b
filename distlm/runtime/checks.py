"""This module checks that a cluster can take a run, before the first step and for `distlm doctor`.

`Checks` runs in the driver. It puts an `_Inspector` in the place of each worker, and asks it about its node.
"""

import socket
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import mode
from typing import TYPE_CHECKING, NamedTuple

import torch

from distlm.data.dataset import Dataset
from distlm.errors import ClusterError, DistlmError, WorkerLost
from distlm.machine import total_bytes
from distlm.model.devices import gpu_fault
from distlm.parallel.mesh import TIMEOUT, Mesh, WorkerContext
from distlm.runtime.group import Result
from distlm.runtime.probes import Endpoint, accepts, differences, gloo_address, versions, within
from distlm.store.folder import Folder

if TYPE_CHECKING:
    from distlm.runtime.actor_group import ActorGroup

_CHECK_SECONDS = 60.0
_VISIBLE_SECONDS, _LOOK_SECONDS = 5.0, 0.2  # A network file system may be slow to show a new file.
_MARKER = "driver"


@dataclass(frozen=True)
class Requirements:
    data: Dataset | None = None
    run: Folder | None = None
    precision: str = "auto"
    worker_bytes: float = 0


class Fault(NamedTuple):
    node_id: str
    text: str  # names the node and the cure


def require(group: "ActorGroup", needs: Requirements) -> None:
    """Raise on the first check that fails, naming any nodes that the run could do without."""
    for name, faults in Checks(group, needs):
        if faults:
            nodes = {each.node_id for each in faults}
            others = len(nodes) - 1
            note = f" (and {others} more; distlm doctor lists them)" if others else ""
            # Leaving nodes out cures neither a layout that is too large nor a fault that all of them have.
            is_general = name == "memory" or nodes == set(group.node_ids)
            raise ClusterError(faults[0].text + note, [] if is_general else sorted(nodes))


class _Inspector:
    """A method that looks for a fault returns it as text, or None."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    def read_data(self, folder: Folder, fingerprint: str) -> str | None:
        try:
            data = Dataset(folder)
            if data.fingerprint != fingerprint:
                return "it finds other data there"
            names = set(folder.names())
            for split in data.manifests[0]["splits"].values():
                if missing := [shard["file"] for shard in split["shards"] if shard["file"] not in names]:
                    return f"{missing[0]} is missing there"
            data.counts()
        except (OSError, DistlmError) as error:
            return _reason(error)
        return None

    def answer_marker(self, folder: Folder) -> str | None:
        """Wait for the driver's marker file, and write one beside it for the driver to find."""
        try:
            if not within(_VISIBLE_SECONDS, lambda: _MARKER in folder.names(), _LOOK_SECONDS):
                return "it does not see what the driver wrote there"
            folder.put(str(self._context.rank), b"\n")
        except (OSError, DistlmError) as error:
            return _reason(error)
        return None

    def listen(self) -> Endpoint | str:
        """Listen at the address that gloo would use. Return the endpoint, or the reason for a failure."""
        try:
            address = gloo_address()
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._server = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            return str(error)
        return address, self._server.getsockname()[1]

    def reach(self, endpoints: Sequence[Endpoint]) -> list[bool]:
        with ThreadPoolExecutor(min(len(endpoints), 256)) as threads:
            return list(threads.map(accepts, endpoints))

    def connect(self) -> None:
        """Run one real collective along each axis of the mesh."""
        mesh = Mesh.connect(self._context)
        total = mesh.data.sum(mesh.vocab.sum(torch.ones(1, device=self._context.layout.device))).item()
        if total != self._context.layout.workers:
            raise RuntimeError(f"a sum over {self._context.layout.workers} workers came to {total}")


class Checks:
    """Runs the checks on a worker group. Iterating yields each check's name and the faults that it found."""

    def __init__(self, group: "ActorGroup", needs: Requirements) -> None:
        self._group, self._needs, self._nodes = group, needs, group.node_ids
        self._first_ranks = sorted(self._nodes.index(node) for node in set(self._nodes))

    def __iter__(self) -> Iterator[tuple[str, list[Fault]]]:
        self._group.build(_Inspector)
        yield "versions", self._faults(self._versions())
        if self._group.layout.device == "cuda":
            yield "GPUs", self._faults(self._gpus(self._needs.precision))
        if self._needs.worker_bytes:
            yield "memory", self._faults(self._memory())
        if self._needs.data:
            yield "data", self._faults(self._data(self._needs.data))
        if self._needs.run:
            yield "run storage", self._faults(self._run_storage(self._needs.run))
        yield "collectives", self._faults(self._collectives())

    def _faults(self, by_rank: Iterator[tuple[int, str]]) -> list[Fault]:
        faults = (Fault(self._nodes[rank], f"{self._group.node_of(rank)} {text}") for rank, text in by_rank)
        return list(dict.fromkeys(faults))

    def _ask(self, what: str, question: Callable[[_Inspector], Result]) -> list[Result]:
        has_nccl = self._group.layout.device == "cuda"  # It can take a minute to connect.
        try:
            return self._group.call(question, TIMEOUT.total_seconds() if has_nccl else _CHECK_SECONDS)
        except WorkerLost as error:
            raise WorkerLost(f"{error}, in the check of {what}") from error

    def _ask_about(self, folder: Folder, question: Callable[[_Inspector], str | None]) -> list[str | None]:
        """Ask each node about a folder, and ask again after any outage, which would be no node's fault."""
        faults = self._ask(str(folder), question)
        if any(faults) and _is_uri(folder):
            folder.exists()  # retries until the storage answers
            faults = self._ask(str(folder), question)
        return faults

    def _versions(self) -> Iterator[tuple[int, str]]:
        for rank, theirs in enumerate(self._ask("versions", lambda _: versions())):
            yield from ((rank, fault) for fault in differences(theirs, versions()))

    def _gpus(self, precision: str) -> Iterator[tuple[int, str]]:
        faults = self._ask("the GPUs", lambda _: gpu_fault(precision))
        if not any(faults):  # Unlike cards round differently, so their copies of the weights would drift.
            names = self._ask("the GPUs", lambda _: torch.cuda.get_device_name())
            usual, cure = mode(names), "use cards of one kind, as CUDA_VISIBLE_DEVICES can choose them"
            faults = [None if name == usual else f"has a {name} beside a {usual}; {cure}" for name in names]
        return ((rank, fault) for rank, fault in enumerate(faults) if fault)

    def _memory(self) -> Iterator[tuple[int, str]]:
        workers = Counter(self._nodes)
        for rank, supply in enumerate(self._ask("memory", lambda _: total_bytes())):
            need = workers[self._nodes[rank]] * self._needs.worker_bytes
            if need > supply:
                cure = "spread more workers over more nodes; distlm plan shows what each layout needs"
                shortage = f"has {supply / 2**30:.1f} GiB of memory, and the run needs {need / 2**30:.1f}"
                yield rank, f"{shortage}; {cure}"

    def _data(self, data: Dataset) -> Iterator[tuple[int, str]]:
        for folder, manifest in zip(data.folders, data.manifests, strict=True):
            read = partial(_Inspector.read_data, folder=folder, fingerprint=manifest["fingerprint"])
            for rank, fault in enumerate(self._ask_about(folder, read)):
                if fault:
                    yield rank, f"cannot read the data: {fault}; {_storage_cure(folder)}"

    def _run_storage(self, run: Folder) -> Iterator[tuple[int, str]]:
        """Exchange marker files with each node, because a path that it can write may still be a local one."""
        name = f".check-{uuid.uuid4().hex}"
        folder = run / name
        folder.put(_MARKER, b"\n")
        try:
            faults = self._ask_about(folder, lambda node: node.answer_marker(folder))
            expected = {str(rank) for rank, fault in enumerate(faults) if not fault}
            within(_VISIBLE_SECONDS, lambda: expected <= set(folder.names()), _LOOK_SECONDS)
            seen = folder.names()
        finally:
            run.delete(name)
        for rank, fault in enumerate(faults):
            if str(rank) not in seen:
                reason = fault or "the driver does not see what it wrote"
                yield rank, f"does not share {run}: {reason}; {_storage_cure(run)}"

    def _collectives(self) -> Iterator[tuple[int, str]]:
        """Try plain connections and then a collective, because gloo's errors do not name the nodes."""
        faults = list(self._links()) if len(self._first_ranks) > 1 else []
        yield from faults
        if not faults:
            self._ask("the collectives", lambda node: node.connect())

    def _links(self) -> Iterator[tuple[int, str]]:
        cure = "set GLOO_SOCKET_IFNAME on that node to the interface that the others reach, or unset it"
        endpoints = self._ask("the links", lambda node: node.listen())
        if unbound := [rank for rank in self._first_ranks if isinstance(endpoints[rank], str)]:
            yield from ((rank, f"cannot listen for gloo: {endpoints[rank]}; {cure}") for rank in unbound)
            return
        targets = [each for rank in self._first_ranks if not isinstance(each := endpoints[rank], str)]
        reached = self._ask("the links", lambda node: node.reach(targets))
        cut = [
            (source, target)
            for source in self._first_ranks
            for target, success in zip(self._first_ranks, reached[source], strict=True)
            if not success and source != target
        ]
        while cut:  # blame as few nodes as explain it all
            blame = Counter(target for _, target in cut)
            worst = max(blame, key=lambda rank: (blame[rank], rank))
            source = next(source for source, target in cut if target == worst)
            fault = f"cannot be reached at {endpoints[worst][0]} from {self._group.node_of(source)}"
            yield worst, f"{fault}; open every TCP port between the nodes, and {cure}"
            cut = [pair for pair in cut if worst not in pair]


def _is_uri(folder: Folder) -> bool:
    return "://" in folder.location


def _storage_cure(folder: Folder) -> str:
    if _is_uri(folder):
        return "give that node the credentials, and any AWS_ENDPOINT_URL, before `ray start`"
    return "put it on a file system that every node mounts at that path, or use an s3:// or gs:// URI"


def _reason(error: Exception) -> str:
    """Return an error's message without its cure, which was written for a run on one machine."""
    return str(error).rpartition("; ")[0] or str(error)
