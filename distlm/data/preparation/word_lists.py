"""Read the word list that `vocab.source` names. All its lines must have their word in the same column."""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import PrepareConfig, ReadingConfig
from distlm.data.readers import read_rows
from distlm.data.readers.delimited import NoHeaderError, tables_in, warn_of_total
from distlm.data.readers.spans import SKIPPING_CURE, Reading, Span
from distlm.data.tokenizers import Tokenizer
from distlm.data.vocabulary import SPECIAL_WORDS, Vocabulary, is_word
from distlm.errors import UserError
from distlm.store.folder import Entry

_NUMBER = r"(?:[-+]?(?:\d[\d,]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|-inf)"
_WORD = r"(?P<word>[^ \t]+)"
_WORD_FIRST = rf"^[ \t]*{_WORD}(?:[ \t]+{_NUMBER})*(?:[ \t]+#fairseq:overwrite)?[ \t]*$"
_NUMBER_FIRST = rf"^[ \t]*\d+(?:[ \t]+{_WORD}(?:[ \t]+{_NUMBER})*)?[ \t]*$"
_COUNTED_BY_UNIQ = r"^ +\d+ "
_KALDI_SYMBOL = r"^(<eps>|#\d+)$"

log = logging.getLogger(__name__)


def read_word_list(file: Entry, config: PrepareConfig) -> Vocabulary:
    """Read a word list and keep its order, so that all data prepared from it shares its ids."""
    words, tokenizer = _listed(file, config), Tokenizer.configured(config.tokenizer)
    words = words.filter(pc.not_equal(words, ""))
    warn_of_total(file.place, "".join(words[-1:].to_pylist()), "a word")
    if len(words) and words[0].as_py() == "<eps>":
        log.info("left out <eps> and any symbols such as #0 in %s, which only Kaldi's graphs use", file.place)
        words = words.filter(pc.invert(pc.match_substring_regex(words, _KALDI_SYMBOL)))
    if not tokenizer.definition:
        tokens = tokenizer(words)
        if len(broken := np.flatnonzero(tokens.lengths != 1)):
            log.warning(
                "left out %d words of %s that are not one token to this tokenizer, such as %r",
                *(len(broken), file.place, words[broken[0]].as_py()),
            )
        words = tokens.words.take(tokens.indices[np.repeat(tokens.lengths == 1, tokens.lengths)])
    if not len(words := pc.unique(words.filter(is_word(words)))):
        raise UserError(f"{file.place} has no words; give vocab.source a word a line")
    words = pa.concat_arrays([pa.array(SPECIAL_WORDS, pa.large_string()), words])
    return Vocabulary(words, np.zeros(len(words), np.int64), tokenizer)


def _listed(file: Entry, config: PrepareConfig) -> pa.Array:
    """Take a table's column if it is named, and otherwise the column that does not hold numbers."""
    table = ReadingConfig(text_field=config.word_field or "word")
    kind = Span.of(file, table).format
    if kind in ("jsonl", "parquet", "arrow") or config.word_field:
        table = replace(table, format="tsv", quoting=False) if kind == "text" else table
        return _texts(file, replace(table, quoting=config.quoting and table.quoting))
    lines = _texts(file, ReadingConfig(format="text"))
    if _has_word2vec_header(lines):
        lines = lines[1:]
    # A quotation mark may be a word, so only a file with commas or semicolons is read as CSV.
    if _share(lines, "[,;]" if kind == "csv" else rf"^[^ \t]*[^\d \t][,;] ?{_NUMBER}$") > 0.5:
        lines = _with_tabs(file, lines.to_pylist())
    if (words := _words_in(lines)).null_count and kind in ("csv", "tsv"):
        with suppress(NoHeaderError):
            return _texts(file, replace(table, quoting=kind == "csv"))
    if words.null_count:
        has_header = words.null_count == 1 and not words[0].is_valid and _share(lines[1:], "\t") == 1
    else:
        has_header = kind == "csv" and pc.utf8_lower(lines[:1]).to_pylist() == ["word"]
    if has_header:
        log.info("took the first line of %s for its header", file.place)
        return words[1:]
    if words.null_count:
        raise UserError(
            f"{file.place}, line {pc.index(words.is_null(), True).as_py() + 1}: a word list has "
            "a word a line, with only numbers beside it; mend it, or name its column with word_field"
        )
    return words


def _has_word2vec_header(lines: pa.Array) -> bool:
    """Say whether the first line gives the number of the others, and the width of the vectors in them."""
    first, second = [*lines[:2].to_pylist(), "", ""][:2]
    width = len(second.split()) - 1
    return width > 1 and first.split() == [str(len(lines) - 1), str(width)]


def _texts(file: Entry, config: ReadingConfig) -> pa.Array:
    reading = Reading(Span.of(file, config), config)
    try:
        batches = [rows.texts.drop_null() for rows in read_rows(reading)]
    except UserError as error:  # The readers' cures name the settings of the corpus.
        message = str(error).replace(SKIPPING_CURE, "")
        if "encoding=" in message:
            message = f"{message.partition('; ')[0]}; save the word list as UTF-8 text"
        elif reading.span.format == "jsonl":
            message += "; if the words are the keys, list them with `jq -r 'keys_unsorted[]'`"
        raise type(error)(message.replace("text_field", "word_field")) from error
    for warning in reading.warnings():
        log.warning("%s", warning.replace("text_field", "word_field"))
    return pa.chunked_array(batches, pa.large_string()).combine_chunks()


def _words_in(lines: pa.Array) -> pa.Array:
    """Return each line's word under the form that more lines have, or null if the line has another form."""
    forms = [_WORD_FIRST, _NUMBER_FIRST]
    if _share(lines, _COUNTED_BY_UNIQ) > 0.5:  # This decides if the words are numbers too.
        forms.reverse()
    is_blank, found = pc.match_substring_regex(lines, r"^[ \t]*$"), []
    for form in forms:
        found.append(pc.if_else(is_blank, "", pc.extract_regex(lines, form).flatten()[0]))
        if not found[-1].null_count:
            break
    return min(found, key=lambda words: words.null_count)


def _with_tabs(file: Entry, lines: list[str]) -> pa.Array:
    """Rewrite CSV's rows with tabs between their cells."""
    rows = tables_in([f"{line}\n" for line in lines], ",;", strict=True)[0].rows
    if not rows:
        raise UserError(f"a word in {file.place} has a misplaced quote, or needs quotes; mend it")
    for number, row in enumerate(rows, 1):  # pandas leaves the header's first cell empty.
        if (not row[0] and number > 1) or "\n" in "".join(row):
            raise UserError(f"{file.place}, row {number}: the word is missing, or needs quotes; mend it")
    return pa.array(map("\t".join, rows), pa.large_string())


def _share(lines: pa.Array, pattern: str) -> float:
    """Return the share of the lines that match a pattern, leaving blank ones aside."""
    filled = pc.match_substring_regex(lines, r"\S").true_count
    return float(pc.match_substring_regex(lines, pattern).true_count / max(filled, 1))
