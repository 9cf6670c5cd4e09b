"""Find the work that `score --out` has finished, by holding its receipts against the files of today."""

from collections import defaultdict
from dataclasses import fields

from distlm.tools.filtering.files import Job, Piece
from distlm.tools.filtering.notes import Receipt, StoredScores
from distlm.tools.filtering.report import Tally
from distlm.tools.filtering.selection import Bounds


def tallies(job: Job, pieces: list[Piece], bounds: list[Bounds]) -> dict[str, Tally]:
    """Return by name the totals of the finished pieces, and delete the outputs of any other piece."""
    named, stored_bounds = {piece.name: piece for piece in pieces}, [list(each) for each in bounds]
    totals = {each.name for each in fields(Tally)}  # Another release may have kept other totals.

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
