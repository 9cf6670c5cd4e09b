"""Read an ARPA file as a back-off model. Like KenLM, the model splits text at ASCII white space alone."""

import logging
import math
from typing import NoReturn

import numpy as np
import pyarrow as pa

from distlm.data.readers.signatures import whole_file
from distlm.data.readers.spans import Reading
from distlm.data.tokenizers import ARPA, Tokenizer
from distlm.data.vocabulary import END, SPECIAL_WORDS, UNKNOWN, Vocabulary
from distlm.errors import UserError
from distlm.ngram.arpa_parser import LOG10_ZERO, NO_MODEL, Parser, Table
from distlm.ngram.backoff import Backoff, with_signed_zeros
from distlm.ngram.model import NgramModel
from distlm.ngram.trie import Trie
from distlm.store.folder import Entry

_BINARY_FORMATS = {
    b"mmap lm ": "KenLM",
    b"SRILM_BINARY_NGRAM": "SRILM",
    b"blmt": "IRSTLM",
    b"Trie Language Model": "CMU Sphinx",
}
_LEAST_LIKELY = -35  # This is in nats. No corpus is large enough to count a rarer word.

log = logging.getLogger(__name__)


def is_arpa(file: Entry) -> bool:
    """Say whether a file has an ARPA heading near its start. A pipe cannot be read twice, and so has none."""
    # Without its null bytes, a file in UTF-16 is refused as a model, and is not taken for text to score.
    start = whole_file(file).first_bytes().replace(b"\0", b"").decode("ascii", "ignore")
    return "\\data\\" in map(str.strip, start.splitlines())


def read_arpa(file: Entry) -> NgramModel:
    """Read a file in UTF-8, whatever the encoding of the text to score is."""
    reading = whole_file(file)
    start = reading.first_bytes()
    for mark, toolkit in _BINARY_FORMATS.items():
        if start.startswith(mark):
            cure = "give the ARPA file that it came from"
            raise UserError(f"{file.place} is in {toolkit}'s binary format; {cure}")
    if b"\0" in start.partition(b"\\data\\")[0]:
        raise UserError(f"{file.place} {NO_MODEL}")
    spelled, tables = Parser(reading).parse()
    ngrams = _Builder(reading, spelled, tables).build()
    words = pa.concat_arrays([pa.array(SPECIAL_WORDS, spelled.type), spelled[len(SPECIAL_WORDS) : -1]])
    return NgramModel(Vocabulary(words, _counts(ngrams.logs[0][:-1]), Tokenizer(ARPA)), "arpa", ngrams)


def _counts(unigrams: np.ndarray) -> np.ndarray:
    """Estimate the counts, which the file lacks, by taking its least likely word to occur once."""
    words = unigrams[len(SPECIAL_WORDS) :]
    least = words[words > _LEAST_LIKELY].min(initial=0)
    return np.exp(unigrams - least, dtype=np.float64).round().astype(np.int64)


def _within_records(table: Table, start_mark: int) -> Table:
    """Leave out what crosses the end of a record, as IRSTLM's and CMU Sphinx's files have it.

    A context holds at most one start mark, and an end mark in a context stands for a word that is not given.
    """
    is_kept = (table.words[:, :-1] != start_mark).all(1) & (table.words[:, 1:] != END).all(1)
    table.backoffs[table.words[:, 0] == END] = 0
    return table if is_kept.all() else Table(*(each[is_kept] for each in table))


class _Builder:
    def __init__(self, reading: Reading, spelled: pa.Array, tables: list[Table]) -> None:
        """`spelled` is the vocabulary as the file spells it, followed by the start mark."""
        self._reading, self._spelled = reading, spelled
        self._tables = [_within_records(table, len(spelled) - 1) for table in tables]

    def build(self) -> Backoff:
        """Build the model. If pruning removed an n-gram's parent, that gets its backed-off probability."""
        trie, nodes = self._trie()
        model = Backoff(trie, [], [])
        for level, (table, contexts) in enumerate(zip(self._tables, trie.contexts(), strict=True)):
            if (contexts < 0).any():
                self._refuse_orphan(trie, level, contexts < 0)
            if level:
                model.backoffs[-1] = with_signed_zeros(model.backoffs[-1], contexts)
                logs = model.backoffs[-1][contexts] + model.logs[-1][trie.parents(level)]
            else:
                logs = np.full(len(self._spelled), LOG10_ZERO * math.log(10), np.float32)
            model.logs.append(logs)
            model.backoffs.append(np.zeros_like(logs))
            rows = self._first_rows(table, nodes[level])
            own = nodes[level][rows]
            logs[own], model.backoffs[-1][own] = table.logs[rows], table.backoffs[rows]
        model.backoffs.pop()
        if UNKNOWN not in nodes[0]:
            place = self._reading.span.file.place
            log.warning("%s has no <unk>, so that word is given a probability of 1e-99", place)
        return model

    def _trie(self) -> tuple[Trie, list[np.ndarray]]:
        """Return a trie of the n-grams and all their suffixes, and the node of each row of each table."""
        tables, base = self._tables, np.int64(len(self._spelled))
        nodes = [table.words[:, 0] for table in tables]  # These are each n-gram's suffix in the latest level.
        keys = [np.arange(base)]
        for level in range(1, len(tables)):
            wanted = [nodes[each] * base + tables[each].words[:, level] for each in range(level, len(tables))]
            distinct, places = np.unique(np.concatenate(wanted), return_inverse=True)
            nodes[level:] = np.split(places.astype(np.int32), np.cumsum(list(map(len, wanted)))[:-1])
            keys.append(distinct)
        return Trie.of_keys(keys), nodes

    def _first_rows(self, table: Table, nodes: np.ndarray) -> np.ndarray | slice:
        """Select the rows that count. Of an n-gram that is listed again, KenLM too takes the first entry."""
        if np.bincount(nodes, minlength=1).max() <= 1:
            return slice(None)
        firsts = np.unique(nodes, return_index=True)[1]
        again = np.delete(np.arange(len(nodes)), firsts)
        log.warning(
            "%s: %r is listed again%s, and only the first entry counts",
            self._reading.span.place_of(int(table.lines[again[0]])),
            self._text(table.words[again[0]]),
            f", as are {len(again) - 1:,} more of its order" * (len(again) > 1),
        )
        return firsts

    def _refuse_orphan(self, trie: Trie, level: int, is_orphan: np.ndarray) -> NoReturn:
        """Name a line whose n-gram is, or ends in, one of the level's nodes that have no context."""
        for table in self._tables[level:]:
            *_, (_, suffixes) = trie.walk(list(table.words.T[: level + 1]))
            if len(rows := np.flatnonzero(is_orphan[suffixes])):
                break
        words = table.words[rows[0]]
        self._reading.refuse(
            int(table.lines[rows[0]]),
            f"{self._text(words)!r} is listed, and its context {self._text(words[1:])!r} is not; mend it",
        )

    def _text(self, ids: np.ndarray) -> str:
        return " ".join(self._spelled.take(ids[::-1]).to_pylist())[:80]
