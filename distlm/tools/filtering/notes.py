"""Keep the notes that let `score --out` go on: which pieces are finished, and their records' scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distlm.data.dataset import fingerprint
from distlm.scoring.scorer import Scores
from distlm.store.folder import Folder
from distlm.store.threads import in_threads

SCORES = pa.schema(
    {
        "piece": pa.int64(),
        "perplexity": pa.float64(),
        "log10_prob": pa.float64(),
        "tokens": pa.int64(),
        "oov": pa.int64(),
        "bits_per_byte": pa.float64(),
    }
)
"""A stored table has a row for each record. `piece` counts from the first piece of the task."""

Receipt = dict[str, Any]


@dataclass(frozen=True)
class Receipts:
    """Each task writes one file, with a receipt for each of its pieces by name."""

    folder: Folder

    def put(self, receipts: dict[str, Receipt]) -> None:
        self.folder.put_json(f"{fingerprint(list(receipts))}.json", receipts)

    def read(self, is_stale: Callable[[str, Receipt], bool]) -> dict[str, Receipt]:
        """Return every receipt but the stale ones, which are deleted so that none can fit again later."""

        def read_file(name: str) -> dict[str, Receipt]:
            receipts = self.folder.get_json(name)
            valid = {piece: each for piece, each in receipts.items() if not is_stale(piece, each)}
            if not valid:
                self.folder.delete(name)
            elif valid != receipts:
                self.folder.put_json(name, valid)
            return valid

        names = [name for name in self.folder.names() if name.endswith(".json")]
        return {piece: each for found in in_threads(read_file, names) for piece, each in found.items()}


@dataclass(frozen=True)
class StoredScores:
    """These are the scores of some of the pieces in one stored table."""

    table: Folder
    pieces: Sequence[int]

    def perplexities(self) -> Iterator[np.ndarray]:
        return (group["perplexity"].to_numpy() for group in self._groups(["perplexity"]))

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
        with self.table.open() as source:
            file = self.table.with_retries(lambda: pq.ParquetFile(source))
            for number in range(file.num_row_groups):
                group = self.table.with_retries(
                    partial(file.read_row_group, number, ["piece", *columns], False)
                )
                yield group.filter(pc.is_in(group["piece"], pa.array(self.pieces))).select(columns)
