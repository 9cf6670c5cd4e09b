"""Find the work that `score --out` has finished, by holding its receipts against the files of today.

A piece has one receipt once its scores are stored for ranking, and another once its outputs are written.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.tables import TableFile
from distlm.data.workspace import Receipt
from distlm.scoring.scorer import Scores
from distlm.store.folder import Folder
from distlm.tools.filtering.files import Job, Piece
from distlm.tools.filtering.report import Tally
from distlm.tools.filtering.selection import Bounds

_TYPES = {"piece": "int64", "tokens": "int64", "oov": "int64"}
SCORES = pa.schema((name, _TYPES.get(name, "float64")) for name in ("piece", "ranked", *Scores._fields))
"""A stored table has a row for each record. `piece` counts from the first piece of the task."""


@dataclass(frozen=True)
class StoredScores:
    """These are the scores of some of the pieces in one stored table."""

    table: Folder
    pieces: Sequence[int]

    def ranked(self) -> Iterator[np.ndarray]:
        return (group["ranked"].to_numpy() for group in self._groups(["ranked"]))

    def reader(self) -> Callable[[int], Scores]:
        """Return a function that gives the next so many scores, or fewer if they have run out."""
        groups, held = self._groups(Scores._fields), SCORES.empty_table().select(Scores._fields)

        def take(count: int) -> Scores:
            nonlocal held
            while len(held) < count and (group := next(groups, None)) is not None:
                held = pa.concat_tables([held, group])
            taken, held = held[:count], held[count:]
            return Scores(*(column.to_numpy() for column in taken.columns))

        return take

    def _groups(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        file = TableFile(self.table, "delete it, and run the same command again", stays_open=True)
        for group in file.in_parts(["piece", *columns]):
            yield group.filter(pc.is_in(group["piece"], pa.array(self.pieces))).select(columns)


def tallies(job: Job, pieces: list[Piece], bounds: list[Bounds]) -> dict[str, Tally]:
    """Return by name the totals of the finished pieces, and delete the outputs of any other piece."""
    named, stored_bounds = {piece.name: piece for piece in pieces}, list(map(list, bounds))
    totals = {total.name for total in fields(Tally)}  # Another release may have kept other totals.

    def is_stale(name: str, receipt: Receipt) -> bool:
        if (piece := named.get(name)) is None or (
            (receipt["origin"], receipt["bounds"]) == (piece.origin, stored_bounds)
            and receipt["tally"].keys() == totals
            and all(map(job.out.is_file, piece.outputs))
        ):
            return False
        for output in piece.outputs:  # Once the receipt has gone, these would pass for the user's files.
            job.out.delete(output)
        return True

    receipts = job.written.read(is_stale)
    return {name: Tally(**receipts[name]["tally"]) for name in named if name in receipts}


def scored(job: Job, pieces: list[Piece]) -> dict[str, Receipt]:
    """Return by name the receipts of the pieces whose scores are stored. Unneeded tables are deleted."""
    origins, tables = {piece.name: piece.origin for piece in pieces}, set(job.tables.names())

    def is_stale(name: str, receipt: Receipt) -> bool:
        return receipt["table"] not in tables or origins.get(name) != receipt["origin"]

    receipts = job.scored.read(is_stale)
    for name in tables - {receipt["table"] for receipt in receipts.values()}:
        job.tables.delete(name)
    return receipts


def by_table(
    job: Job, pieces: list[Piece], receipts: dict[str, Receipt]
) -> list[tuple[list[Piece], StoredScores]]:
    """Group pieces by the table that has their scores, in the table's order."""
    tables = defaultdict[str, dict[int, Piece]](dict)
    for piece in pieces:
        tables[receipts[piece.name]["table"]][receipts[piece.name]["number"]] = piece
    return [
        ([held[number] for number in sorted(held)], StoredScores(job.tables / name, sorted(held)))
        for name, held in tables.items()
    ]
