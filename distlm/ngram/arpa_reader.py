"""Read an ARPA file as a back-off model. The model splits the text that it scores at white space."""

import logging
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import ReadingConfig
from distlm.corpus.readers.lines import blocks, is_clean
from distlm.corpus.readers.spans import Reading, Span
from distlm.corpus.tokenizers import Tokenizer
from distlm.corpus.vocabulary import SPECIAL_WORDS, UNKNOWN, Vocabulary, is_word
from distlm.errors import UserError
from distlm.machine import available_bytes
from distlm.ngram.backoff import Backoff, with_signed_zeros
from distlm.ngram.model import NgramModel
from distlm.ngram.trie import Trie
from distlm.store.folder import Entry

_HEADING = re.compile(r"^[ \t]*\\(data\\|end\\|\d+-grams:)[ \t]*$", re.MULTILINE)
_DECLARED = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)")
_KENLM_BINARY = b"mmap lm "
_NO_MODEL = "is not a model; give a model folder, a run folder or an ARPA file in UTF-8"
_PREAMBLE_LINES = 1000
_START_BYTES = 2**16
_NGRAM_BYTES = 100
_LOG10_ZERO = -99  # ARPA files write this for the log10 of 0.
_LEAST_LIKELY = -35  # This is in nats. No corpus is large enough to count a rarer word.

log = logging.getLogger(__name__)


class _Table(NamedTuple):
    words: np.ndarray
    """The shape is (n-grams, order), with each n-gram's last word first."""
    logs: np.ndarray
    backoffs: np.ndarray


def is_arpa(file: Entry) -> bool:
    """Say whether a file has an ARPA heading near its start. A pipe cannot be read twice, and so has none."""
    if file.size is None:
        return False
    reading = Reading(Span.of(file, config := ReadingConfig(format="text")), config)
    with reading.explain_damage(lambda: 1), reading.span.bytes() as stream:
        start = stream.read(_START_BYTES).decode("utf-8-sig", "replace")
    return "\\data\\" in map(str.strip, start.splitlines())


def read_arpa(file: Entry) -> NgramModel:
    config = ReadingConfig(format="text")
    reading = Reading(Span.of(file, config), config)
    with file.place.stream() as stream:
        if stream.read(len(_KENLM_BINARY)) == _KENLM_BINARY:
            raise UserError(f"{file.place} is in KenLM's binary format; give the ARPA file that it came from")
    if reading.is_binary():
        raise UserError(f"{file.place} {_NO_MODEL}")
    words, tables = _Parser(reading).parse()
    ngrams = _build_backoff(tables, len(words), str(file.place))
    vocabulary = Vocabulary(words, _counts(ngrams.logs[0][:-1]), Tokenizer("whitespace"))
    return NgramModel(vocabulary, "arpa", ngrams)


def _counts(unigrams: np.ndarray) -> np.ndarray:
    """Estimate the counts, which the file lacks, by taking its least likely word to occur once."""
    words = unigrams[len(SPECIAL_WORDS) :]
    least = words[words > _LEAST_LIKELY].min(initial=0)
    return np.exp(unigrams - least, dtype=np.float64).round().astype(np.int64)


class _Parser:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._place = reading, reading.span.file.place

    def parse(self) -> tuple[pa.Array, list[_Table]]:
        """Return the vocabulary, and a table of n-grams for each order."""
        declared: dict[int, int] = {}
        unigrams: list[tuple[pa.Array, np.ndarray, np.ndarray]] = []
        parts: dict[int, list[_Table]] = {}
        marked = None  # This will be the vocabulary as the file spells it, then the start mark.
        for heading, number, text in self._sections():
            if heading == "data\\":
                declared |= {int(order): int(size) for order, size in _DECLARED.findall(text)}
                self._check_size(sum(declared.values()))
            elif (order := int(heading.partition("-")[0])) == 1:
                unigrams.append(self._entries(1, number, text))
            else:
                marked = self._vocabulary(unigrams) if marked is None else marked
                words, *numbers = self._entries(order, number, text)
                parts.setdefault(order, []).append(_Table(self._ids(words, marked, order), *numbers))
        marked = self._vocabulary(unigrams) if marked is None else marked
        parts[1] = [_Table(self._ids(words, marked, 1), *numbers) for words, *numbers in unigrams]

        tables = []
        for order in range(1, max([*declared, *parts]) + 1):
            found = sum(len(part.logs) for part in parts.get(order, ()))
            if order not in parts or found != declared.get(order):
                promised = declared.get(order, 0)
                raise UserError(
                    f"{self._place} declares {promised:,} {order}-grams and has {found:,}; mend it"
                )
            tables.append(_Table(*map(np.concatenate, zip(*parts.pop(order), strict=True))))
        specials = pa.array(SPECIAL_WORDS, marked.type)
        return pa.concat_arrays([specials, marked[len(specials) : -1]]), tables

    def _sections(self) -> Iterator[tuple[str, int, str]]:
        """Yield (section heading, first line's number, lines) for the text after `\\data\\`."""
        heading = None
        for number, block in blocks(self._reading):
            if not is_clean(block):
                self._reading.refuse(number, "from here on, this is not UTF-8 text; convert the ARPA file")
            texts = _HEADING.split(block) if "\\" in block else [block]
            for index, text in enumerate(texts):
                if index % 2:
                    heading = text if heading or text == "data\\" else None
                    if heading == "end\\":
                        return
                    continue
                if heading:
                    yield heading, number, text
                number += text.count("\n")
            if not heading and number > _PREAMBLE_LINES:
                break
        if not heading:
            raise UserError(f"{self._place} {_NO_MODEL}")
        raise UserError(f"{self._place} has no \\end\\, so it is cut short; copy it again")

    def _check_size(self, ngrams: int) -> None:
        if (needed := ngrams * _NGRAM_BYTES) > (free := available_bytes()):
            raise UserError(
                f"the {ngrams:,} n-grams of {self._place} take {needed / 2**30:.1f} GiB to read, and "
                f"{free / 2**30:.1f} GiB are free; prune the model, or use a larger machine"
            )

    def _entries(self, order: int, first: int, text: str) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """Parse lines into one flat array of words, log probabilities, and log back-off weights."""
        lines = pc.ascii_trim_whitespace(pa.array(text.split("\n"), pa.large_string()))
        numbers = np.flatnonzero(pc.binary_length(lines).to_numpy())
        fields = pc.ascii_split_whitespace(lines.take(numbers))
        starts, sizes = fields.offsets.to_numpy()[:-1], pc.list_value_length(fields).to_numpy()
        if len(wrong := numbers[(sizes <= order) | (sizes > order + 2)]):
            self._reading.refuse(first + wrong[0], f"this is not a {order}-gram of an ARPA file; mend it")
        weighted, values = sizes == order + 2, np.zeros((2, len(starts)), np.float32)
        try:
            values[0] = fields.values.take(starts).cast(pa.float32())
            values[1, weighted] = fields.values.take(starts[weighted] + order + 1).cast(pa.float32())
        except pa.ArrowInvalid as error:
            raise UserError(f"{self._place} has a wrong {order}-gram ({error}); mend it") from error
        if len(wrong := numbers[~(values < np.inf).all(0) | (values[0] > 0)]):
            self._reading.refuse(first + wrong[0], "this is not the log of a probability; mend it")
        logs, backoffs = np.maximum(values, _LOG10_ZERO) * np.float32(math.log(10))
        return fields.values.take((starts[:, None] + np.arange(order, 0, -1)).ravel()), logs, backoffs

    def _vocabulary(self, unigrams: list[tuple[pa.Array, np.ndarray, np.ndarray]]) -> pa.Array:
        words = pa.chunked_array([each[0] for each in unigrams], pa.large_string()).unique()
        marks = words.filter(pc.invert(is_word(words))).to_pylist()
        if "</s>" not in marks:
            raise UserError(f"{self._place} has no </s> among its unigrams; build it with sentence ends")
        unknown = "<unk>" if "<unk>" in marks else "<UNK>"
        first, last = (pa.array(each, words.type) for each in (["</s>", unknown], ["<s>"]))
        ordinary = words.filter(pc.and_(is_word(words), pc.not_equal(words, unknown)))
        return pa.concat_arrays([first, ordinary, last])

    def _ids(self, words: pa.Array, marked: pa.Array, order: int) -> np.ndarray:
        ids = pc.index_in(words, marked)
        if ids.null_count:
            word = words.filter(ids.is_null())[0].as_py()
            raise UserError(f"{self._place} has {word!r} in a {order}-gram and not as a unigram; mend it")
        return np.asarray(ids).reshape(-1, order)


def _build_backoff(tables: list[_Table], vocab_size: int, name: str) -> Backoff:
    """Build the model. If pruning removed an n-gram's parent, that gets its backed-off probability."""
    # A context holds at most one start mark, so n-grams with a later one can never be looked up.
    tables = [
        _Table(*(each[(table.words[:, :-1] != vocab_size).all(1)] for each in table)) for table in tables
    ]
    nodes = [table.words[:, 0] for table in tables]  # These are each n-gram's suffix in the latest level.
    keys = [np.arange(vocab_size + 1)]
    for level in range(1, len(tables)):
        wanted = [
            nodes[each] * np.int64(vocab_size + 1) + tables[each].words[:, level]
            for each in range(level, len(tables))
        ]
        distinct, places = np.unique(np.concatenate(wanted), return_inverse=True)
        nodes[level:] = np.split(places.astype(np.int32), np.cumsum(list(map(len, wanted)))[:-1])
        keys.append(distinct)

    trie = Trie.of_keys(keys)
    model = Backoff(trie, [], [])
    for level, (table, contexts) in enumerate(zip(tables, trie.contexts(), strict=True)):
        if (contexts < 0).any():
            raise UserError(f"{name} has a {level + 1}-gram whose context is not a {level}-gram; mend it")
        if np.bincount(nodes[level], minlength=1).max() > 1:
            raise UserError(f"{name} lists a {level + 1}-gram twice; mend it")
        if level:
            model.backoffs[-1] = with_signed_zeros(model.backoffs[-1], contexts)
            logs = model.backoffs[-1][contexts] + model.logs[-1][trie.parents(level)]
        else:
            logs = np.full(vocab_size + 1, _LOG10_ZERO * math.log(10), np.float32)
        model.logs.append(logs)
        model.backoffs.append(np.zeros_like(logs))
        logs[nodes[level]], model.backoffs[-1][nodes[level]] = table.logs, table.backoffs
    model.backoffs.pop()
    if UNKNOWN not in nodes[0]:
        log.warning("%s has no <unk>, so that word is given a probability of 1e-99", name)
    return model
