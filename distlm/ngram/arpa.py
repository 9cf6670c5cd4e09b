"""Read and write back-off models as ARPA files. Reading parses a table of each order, and builds their trie.

As in KenLM, only spaces and tabs separate a line's fields, and the model splits text at ASCII white space.
"""

import bisect
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.readers.compression import compressor_for
from distlm.data.readers.lines import blocks, is_clean
from distlm.data.readers.spans import Reading, whole_file
from distlm.data.tokenizers import ARPA, Tokenizer
from distlm.data.tokens import string_buffers
from distlm.data.vocabulary import END, SPECIAL_WORDS, UNKNOWN, Vocabulary, is_word
from distlm.errors import UserError
from distlm.machine import available_bytes
from distlm.ngram.backoff import Backoff, with_signed_zeros
from distlm.ngram.model import NgramModel
from distlm.ngram.trie import Trie
from distlm.store.folder import Entry, Folder

_NO_MODEL = "is not a model; give a model folder, a run folder or an ARPA file in UTF-8"
_LOG10_ZERO = -99  # ARPA files write this for the log10 of 0.

_HEADING = re.compile(r"^[ \t]*\\(data\\|end\\|[0-9]{1,18}-grams:)[ \t]*$", re.MULTILINE)
_DECLARED = re.compile(r"ngram\s+([0-9]{1,18})\s*=\s*([0-9]{1,30})")
_IRSTLM_FORM = re.compile(r"^[ \t]*([iq]ARPA)(?:[ \t0-9]*)$", re.MULTILINE)
_PREAMBLE_LINES = 1000
_NGRAM_BYTES = 100
_HIGHEST_ORDER = 256
_ROUNDING = 1e-3  # Rounding can leave the log10 of a certain word this far above 0.
_LARGEST_WEIGHT = 100  # Some toolkits write 99.999 for the log10 of an infinite back-off weight.

_BINARY_FORMATS = {
    b"mmap lm ": "KenLM",
    b"SRILM_BINARY_NGRAM": "SRILM",
    b"blmt": "IRSTLM",
    b"Trie Language Model": "CMU Sphinx",
}
_LEAST_LIKELY = -35  # This is in nats. No corpus is large enough to count a rarer word.

_CHUNK_LINES = 2**18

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
        raise UserError(f"{file.place} {_NO_MODEL}")
    spelled, tables = _Parser(reading).parse()
    ngrams = _Builder(reading, spelled, tables).build()
    words = pa.concat_arrays([pa.array(SPECIAL_WORDS, spelled.type), spelled[len(SPECIAL_WORDS) : -1]])
    return NgramModel(Vocabulary(words, _counts(ngrams.logs[0][:-1]), Tokenizer(ARPA)), "arpa", ngrams)


def _counts(unigrams: np.ndarray) -> np.ndarray:
    """Estimate the counts, which the file lacks, by taking its least likely word to occur once."""
    words = unigrams[len(SPECIAL_WORDS) :]
    least = words[words > _LEAST_LIKELY].min(initial=0)
    return np.exp(unigrams - least, dtype=np.float64).round().astype(np.int64)


class _Table(NamedTuple):
    """This holds the n-grams of one order, with their numbers in nats."""

    words: np.ndarray
    """The shape is (n-grams, order), with each n-gram's last word first."""
    logs: np.ndarray
    backoffs: np.ndarray
    lines: np.ndarray


class _Entries(NamedTuple):
    """This is a part of a table, whose words are still text, in one flat array."""

    words: pa.Array
    logs: np.ndarray
    backoffs: np.ndarray
    lines: np.ndarray


class _Parser:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._place = reading, reading.span.file.place
        self._declared, self._found = Counter[int](), Counter[int]()

    def parse(self) -> tuple[pa.Array, list[_Table]]:
        """Return the vocabulary as the file spells it, followed by `<s>`, and a table for each order."""
        unigrams: list[_Entries] = []
        parts: dict[int, list[_Table]] = {}
        words = None
        for heading, number, text in self._sections():
            if heading == "data\\":
                self._declare(text)
            elif (order := int(heading.partition("-")[0])) == 1:
                unigrams.append(self._entries(1, number, text))
            else:
                entries = self._entries(order, number, text)
                words = self._vocabulary(unigrams) if words is None else words
                parts.setdefault(order, []).append(self._table(entries, words, order))
        for order, size in self._declared.items():
            if (found := self._found[order]) < size:
                raise UserError(f"{self._place} declares {size:,} {order}-grams and has {found:,}; mend it")
        words = self._vocabulary(unigrams) if words is None else words
        parts[1] = [self._table(entries, words, 1) for entries in unigrams]

        tables = []
        for order in range(1, max(self._declared) + 1):
            own = parts.pop(order, None) or [self._table(self._entries(order, 0, ""), words, order)]
            tables.append(_Table(*map(np.concatenate, zip(*own, strict=True))))
        return words, tables

    def _sections(self) -> Iterator[tuple[str, int, str]]:
        """Yield (section heading, first line's number, lines) for the text after `\\data\\`."""
        heading = None
        for number, block in blocks(self._reading):
            texts = _HEADING.split(block) if "\\" in block else [block]
            for index, text in enumerate(texts):
                if index % 2:
                    heading = text if heading or text == "data\\" else None
                    if heading == "end\\":
                        return
                    continue
                if heading:
                    yield heading, number, text
                elif form := _IRSTLM_FORM.search(text):
                    raise UserError(
                        f"{self._place} is in IRSTLM's {form[1]} format, whose numbers mean something else; "
                        f"convert {'it' if form[1] == 'iARPA' else 'the model that was quantised'} "
                        "with `compile-lm --text=yes IN OUT.arpa`"
                    )
                number += text.count("\n")
            if not heading and number > _PREAMBLE_LINES:
                break
        if not heading:
            raise UserError(f"{self._place} {_NO_MODEL}")
        raise UserError(f"{self._place} has no \\end\\, so it is cut short; copy it again")

    def _declare(self, text: str) -> None:
        for order, size in _DECLARED.findall(text):
            if not 0 < int(order) <= _HIGHEST_ORDER:
                raise UserError(
                    f"{self._place} declares {order}-grams, and orders go from 1 to {_HIGHEST_ORDER}; mend it"
                )
            self._declared[int(order)] = int(size)
        if (needed := (ngrams := self._declared.total()) * _NGRAM_BYTES) > (free := available_bytes()):
            raise UserError(
                f"the {ngrams:,} n-grams of {self._place} take {needed / 2**30:.1f} GiB to read, and "
                f"{free / 2**30:.1f} GiB are free; prune the model, or use a larger machine"
            )

    def _entries(self, order: int, first: int, text: str) -> _Entries:
        """Parse lines of one order, of which the first has the number `first`."""
        if not 0 < order <= _HIGHEST_ORDER:
            self._reading.refuse(first, f"orders go from 1 to {_HIGHEST_ORDER}, and this is {order}; mend it")
        if not is_clean(text):
            self._refuse_bytes(first, text)
        lines = pc.ascii_trim(pa.array(text.split("\n"), pa.large_string()), " \t")
        filled = np.flatnonzero(pc.binary_length(pc.ascii_ltrim_whitespace(lines)).to_numpy())
        lines = lines.take(filled)

        def refuse_any(rows: np.ndarray, reason: str) -> None:
            if len(rows):
                shown = lines[rows[0]].as_py()[:80]
                self._reading.refuse(first + filled[rows[0]], f"{shown!r} {reason}; mend it")

        if "\f" in text or "\v" in text:  # Arrow's quicker split would take these for separators.
            fields = pc.split_pattern_regex(lines, "[ \t]+")
        else:
            fields = pc.ascii_split_whitespace(lines)
        starts, sizes = fields.offsets.to_numpy()[:-1], pc.list_value_length(fields).to_numpy()
        refuse_any(np.flatnonzero((sizes <= order) | (sizes > order + 2)), f"is not a {order}-gram's line")
        room = max(self._declared[order] - self._found[order], 0)
        refuse_any(
            np.arange(room, len(lines)), f"is beyond the header's `ngram {order}={self._declared[order]}`"
        )
        self._found[order] += len(lines)

        weighted, values = sizes == order + 2, np.zeros((2, len(starts)), np.float32)
        values[0] = _numbers(fields.values.take(starts))
        values[1, weighted] = _numbers(fields.values.take(starts[weighted] + order + 1))
        refuse_any(np.flatnonzero(~(values[0] <= _ROUNDING)), "does not start with the log of a probability")
        no_weight = f"is not a {order}-gram followed by the log of a back-off weight"
        refuse_any(np.flatnonzero(~(values[1] <= _LARGEST_WEIGHT)), no_weight)
        # Where tabs set the words apart, a whole number after a space is the rest of a word, as in "page 12".
        large = np.flatnonzero(values[1] >= 1)
        refuse_any(large[np.asarray(pc.match_substring_regex(lines.take(large), r"\t.*\S \d+$"))], no_weight)

        values[0] = np.minimum(values[0], 0)
        logs, backoffs = np.maximum(values, _LOG10_ZERO) * np.float32(math.log(10))
        words = fields.values.take((starts[:, None] + np.arange(order, 0, -1)).ravel())
        return _Entries(words, logs, backoffs, (first + filled).astype(np.uint32))

    def _refuse_bytes(self, first: int, text: str) -> NoReturn:
        lines = enumerate(text.split("\n"), first)
        number, word = next((at, word) for at, line in lines for word in line.split() if not is_clean(word))
        shown = word[:80].encode(errors="replace").decode()
        self._reading.refuse(
            number,
            f"the word {shown!r} is not UTF-8 text; convert the file with `iconv -f ENCODING -t utf-8`",
        )

    def _vocabulary(self, unigrams: list[_Entries]) -> pa.Array:
        words = pa.chunked_array([entries.words for entries in unigrams], pa.large_string()).unique()
        marks = words.filter(pc.invert(is_word(words))).to_pylist()
        if "</s>" not in marks:
            raise UserError(f"{self._place} has no </s> among its unigrams; build it with sentence ends")
        unknown = "<unk>" if "<unk>" in marks else "<UNK>"
        first, last = (pa.array(each, words.type) for each in (["</s>", unknown], ["<s>"]))
        ordinary = words.filter(pc.and_(is_word(words), pc.not_equal(words, unknown)))
        return pa.concat_arrays([first, ordinary, last])

    def _table(self, entries: _Entries, vocabulary: pa.Array, order: int) -> _Table:
        ids = pc.index_in(entries.words, vocabulary)
        if ids.null_count:
            at = pc.index(ids.is_null(), True).as_py()
            word = entries.words[at].as_py()[:80]
            self._reading.refuse(int(entries.lines[at // order]), f"{word!r} is not a unigram; mend it")
        return _Table(np.asarray(ids).reshape(-1, order), *entries[1:])


def _numbers(texts: pa.Array) -> np.ndarray:
    """Convert texts to numbers, with NaN from the first that is not one."""

    def converted(count: int) -> np.ndarray | None:
        try:
            return np.asarray(texts[:count].cast(pa.float32()))
        except pa.ArrowInvalid:
            return None

    if (found := converted(len(texts))) is None:
        good = bisect.bisect(range(len(texts)), False, key=lambda at: converted(at + 1) is None)
        found = np.full(len(texts), np.nan, np.float32)
        found[:good] = converted(good)
    return found


def _within_records(table: _Table, start_mark: int) -> _Table:
    """Leave out what crosses the end of a record, as IRSTLM's and CMU Sphinx's files have it.

    A context holds at most one start mark, and an end mark in a context stands for a word that is not given.
    """
    is_kept = (table.words[:, :-1] != start_mark).all(1) & (table.words[:, 1:] != END).all(1)
    table.backoffs[table.words[:, 0] == END] = 0
    return table if is_kept.all() else _Table(*(column[is_kept] for column in table))


class _Builder:
    def __init__(self, reading: Reading, spelled: pa.Array, tables: list[_Table]) -> None:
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
                logs = np.full(len(self._spelled), _LOG10_ZERO * math.log(10), np.float32)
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

    def _first_rows(self, table: _Table, nodes: np.ndarray) -> np.ndarray | slice:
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


def write_arpa(model: NgramModel, file: Folder) -> None:
    """Write the model to `file`, compressed if the suffix asks for that."""
    ngrams = model.ngrams
    if model.groups or not isinstance(ngrams, Backoff):
        raise UserError(
            f"an ARPA file cannot hold smoothing={model.smoothing}; use kneser_ney, katz or additive"
        )
    words = pa.concat_arrays([model.vocabulary.words, pa.array(["<s>"], model.vocabulary.words.type)])
    if len(spaced := words.filter(pc.match_substring_regex(words, r"[ \t\n\r\x00]|^(<UNK>)?$"))):
        cure = "prepare the text again" if spaced[0].as_py() == "<UNK>" else "use another tokenizer"
        raise UserError(f"an ARPA file cannot hold the word {spaced[0].as_py()!r}; {cure}")
    file.put_chunks("", lambda: map(compressor_for(file.name), _file_chunks(ngrams, words)))


def _file_chunks(model: Backoff, words: pa.Array) -> Iterator[bytes]:
    sizes = list(map(len, model.logs))
    counts = "".join(f"ngram {order}={size}\n" for order, size in enumerate(sizes, 1))
    yield f"\\data\\\n{counts}".encode()
    for level, size in enumerate(sizes):
        yield f"\n\\{level + 1}-grams:\n".encode()
        for start in range(0, size, _CHUNK_LINES):
            yield _ngram_lines(model, words, level, np.arange(start, min(start + _CHUNK_LINES, size)))
    yield b"\n\\end\\\n"


def _ngram_lines(model: Backoff, words: pa.Array, level: int, nodes: np.ndarray) -> bytes:
    def number(nats: np.ndarray) -> pa.Array:
        return pa.array(nats[nodes] / np.float32(math.log(10)) + 0).cast(words.type)

    def joined(separator: str, *columns: pa.Array | pa.Scalar) -> pa.Array:
        return pc.binary_join_element_wise(*columns, pa.scalar(separator, words.type))

    ngram, suffixes = [], nodes
    for below in range(level, -1, -1):
        ngram.append(words.take(model.trie.words[below][suffixes]))
        suffixes = model.trie.parents(below, suffixes)
    weight = map(number, model.backoffs[level : level + 1])
    lines = joined("\t", number(np.minimum(model.logs[level], 0)), joined(" ", *ngram), *weight)
    return string_buffers(joined("\n", lines, pa.scalar("", words.type)))[0].tobytes()
