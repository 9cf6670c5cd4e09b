"""`Model` gives Python programs KenLM's calls, on raw text."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import length_hint
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.tokens import as_records, batch_ranges
from distlm.data.vocabulary import UNKNOWN
from distlm.errors import UserError
from distlm.extras import require_extra
from distlm.scoring.handle import Handle
from distlm.scoring.scorer import LN_10, Marks, Scorer, join_scores
from distlm.scoring.states import FullScore, State, WordScorer
from distlm.store.folder import redact

_BATCH_CHARACTERS, _TEXTS_TOGETHER = 2**20, 64
_SAMPLED_WORDS = 1024
_MARK = "\ufeff"

Texts = Iterable[str | bytes | None]
"""A list, any other iterable, an Arrow array or a pandas column will do."""


class Model:
    """This is a language model of any kind, as `distlm.load` returns it. Probabilities are in log10."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._scorer = handle, handle.open()

    @cached_property
    def _scorer(self) -> Scorer:
        return self._handle.open()  # An error while unpickling would hang a pool, so load on first use.

    def __getstate__(self) -> dict[str, Any]:
        return {"_handle": self._handle}

    def __repr__(self) -> str:
        return f"<distlm.Model from {redact(self._handle.location)}>"

    @property
    def order(self) -> int:
        """Return the number of context words, plus one."""
        return self._scorer.model.order

    def __contains__(self, word: str | bytes) -> bool:
        """Say whether the model knows the word, as it is written or as its tokenizer reads it."""
        word = word if isinstance(word, str) else _text(word)
        if word in ("<s>", "</s>") or self._scorer.model.vocabulary.id_of(word) != UNKNOWN:
            return True
        ids = self._ids(word)
        return len(ids) == 1 and UNKNOWN not in ids

    def score(
        self, sentence: str | bytes, bos: bool = True, eos: bool = True, *, split_lines: bool = False
    ) -> float:
        """Return the text's log10 probability, after a start mark if `bos`, with an end mark if `eos`."""
        if split_lines:
            return self.score_batch([_text(sentence)], bos, eos, split_lines=True)[0]
        return self._scorer.of_text(_text(sentence), bos, eos)[0]

    def score_batch(
        self, sentences: Texts, bos: bool = True, eos: bool = True, *, split_lines: bool = False
    ) -> list[float]:
        """Return the `score` of each text, faster than separate calls. A null gets NaN.

        With `split_lines`, each line that is not blank is scored by itself, and a text gets their sum.
        """
        return self._of_each(sentences, Marks(bos, eos, not split_lines), "log10_prob", split_lines)

    def perplexity(self, sentence: str | bytes, *, split_lines: bool = False) -> float:
        """Return the text's perplexity per token, counting the end mark."""
        if split_lines:
            return self.perplexity_batch([_text(sentence)], split_lines=True)[0]
        total, tokens = self._scorer.of_text(_text(sentence), True, True)
        return float(10 ** min(-total / tokens, 300))

    def perplexity_batch(self, sentences: Texts, *, split_lines: bool = False) -> list[float]:
        """Return the `perplexity` of each text. A null gets NaN."""
        return self._of_each(sentences, Marks(when_blank=not split_lines), "perplexity", split_lines)

    def full_scores(
        self, sentence: str | bytes, bos: bool = True, eos: bool = True
    ) -> Iterator[tuple[float, int, bool]]:
        """Yield each token's log10 probability, its n-gram's length, and whether it is unknown."""
        yield from self._scorer.of_tokens(_text(sentence), bos, eos)

    def tokenize(self, sentence: str | bytes) -> list[str]:
        """Return the tokens that `full_scores` scores, without the end mark."""
        return self._scorer.model.vocabulary.tokenizer.split(_text(sentence))

    def next_words(
        self, sentence: str | bytes = "", bos: bool = True, top: int | None = None
    ) -> dict[str, float]:
        """Return each next word's log10 probability, likeliest first, including `</s>` and `<unk>`."""
        if top is not None and top < 0:
            raise UserError(f"top={top} is not allowed: it must be at least 0")
        found = self._scorer.next_log_probs(self._ids(sentence), bos)
        ranked = _largest(found, top)
        pairs = zip(ranked.tolist(), found[ranked].tolist(), strict=True)
        return {self._words[word]: log_prob / LN_10 for word, log_prob in pairs}

    def BeginSentenceWrite(self, state: State) -> None:
        """Set the state to the start of a record."""
        self._word_scorer.write(state, is_marked=True)

    def NullContextWrite(self, state: State) -> None:
        """Set the state to no context at all, not even a start mark."""
        self._word_scorer.write(state, is_marked=False)

    def BaseScore(self, in_state: State, word: str | bytes, out_state: State) -> float:
        """Return the word's log10 probability after `in_state`, and set `out_state` to what follows it."""
        return self._word_scorer.score(in_state, word, out_state)

    def BaseFullScore(self, in_state: State, word: str | bytes, out_state: State) -> FullScore:
        """Do what `BaseScore` does, and return the word's `log_prob`, `ngram_length` and `oov`."""
        return self._word_scorer.full_score(in_state, word, out_state)

    def BaseScoreBatch(
        self, in_states: Sequence[State], words: Sequence[str | bytes]
    ) -> tuple[list[float], list[State]]:
        """Return each word's `BaseScore` after its own state, and the new states."""
        if isinstance(words, str | bytes) or len(in_states) != len(words):
            raise UserError("BaseScoreBatch takes a list of states and an equally long list of words")
        return self._word_scorer.scores(in_states, words)

    def for_pyctcdecode(
        self,
        labels: list[str],
        unigrams: Collection[str] | None = None,
        alpha: float = 0.5,
        beta: float = 1.5,
        unk_score_offset: float = -10.0,
        lm_score_boundary: bool = True,
    ) -> Any:
        """Return what pyctcdecode's `build_ctcdecoder` would, with this model in KenLM's place."""
        require_extra("pyctcdecode", "for_pyctcdecode")
        from distlm.scoring.pyctcdecode_adapter import decoder

        weights = {"alpha": alpha, "beta": beta, "unk_score_offset": unk_score_offset}
        weights["score_boundary"] = lm_score_boundary
        return decoder(self._for_decoder(), self._scorer.model.vocabulary, labels, unigrams, **weights)

    def for_flashlight(self, dictionary: Any) -> Any:
        """Return a language model for one of flashlight-text's decoders, given its `Dictionary` of words."""
        require_extra("flashlight", "for_flashlight")
        from distlm.scoring.flashlight_adapter import FlashlightModel

        return FlashlightModel(self._for_decoder(), dictionary.get_entry)

    def _for_decoder(self) -> WordScorer:
        """A decoder has its own penalty for unknown words, so they get all the probability of `<unk>`."""
        return WordScorer(self._scorer, self._handle.version, share_unknown=False)

    @cached_property
    def _words(self) -> list[str]:
        return list(self._scorer.model.vocabulary.words.to_pylist())

    @cached_property
    def _word_scorer(self) -> WordScorer:
        return WordScorer(self._scorer, self._handle.version)

    def _ids(self, sentence: str | bytes) -> np.ndarray:
        return self._scorer.model.vocabulary.ids_in(_text(sentence))

    def _of_each(self, sentences: Texts, marks: Marks, name: str, split_lines: bool) -> list[float]:
        found: list[float] = []
        for texts in _batches(sentences):
            if pc.starts_with(texts, _MARK).true_count:
                texts = pc.replace_substring_regex(texts, f"^{_MARK}", "")
            scores = join_scores(self._scorer.scores(texts.fill_null(""), marks, split_lines=split_lines))
            found += np.where(texts.is_null(), np.nan, getattr(scores, name)).tolist()
        return found


def _batches(sentences: Texts) -> Iterator[pa.Array]:
    if isinstance(sentences, str | bytes | Mapping) or hasattr(sentences, "columns"):
        raise TypeError("a batch is a list of texts or a column, not one text or a whole table")
    if isinstance(sentences, pa.Array | pa.ChunkedArray) or hasattr(sentences, "iloc"):
        whole = _as_texts(sentences)
        for chunk in whole.chunks if isinstance(whole, pa.ChunkedArray) else [whole]:
            sizes = pc.binary_length(chunk).fill_null(0).to_numpy() + 1
            yield from (chunk[start:stop] for start, stop in batch_ranges(sizes, _BATCH_CHARACTERS))
        return
    batch, size, rest = [], 0, iter(sentences)
    while texts := list(itertools.islice(rest, _TEXTS_TOGETHER)):
        batch += texts
        if (size := size + sum(map(length_hint, texts)) + len(texts)) >= _BATCH_CHARACTERS:
            yield _as_texts(batch)
            batch, size = [], 0
    yield _as_texts(batch)


def _as_texts(values: Any) -> pa.Array:
    """Convert strings, bytes and any library's nulls. Arrow's own cast would also turn numbers into text."""
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(
                values, pa.large_string() if isinstance(values, list) else None, from_pandas=True
            )
        except (pa.ArrowException, UnicodeError):  # These calls say which text is at fault.
            values = as_records([None if text is None else _text(text) for text in values])
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if values.null_count < len(values) and not re.fullmatch("(large_)?(string|binary)(_view)?", str(kind)):
        raise TypeError(f"a text is a str or bytes, not {kind}")
    return values.cast(pa.large_string())


def _largest(values: np.ndarray, count: int | None) -> np.ndarray:
    """Return the places of the largest values in order. Common words come first, and give a good floor."""
    places = np.arange(0)
    if count and count <= len(first := values[: _SAMPLED_WORDS + count]):
        places = np.flatnonzero(values >= np.partition(first, -count)[-count])
    places = places if len(places) else np.arange(len(values))
    return places[np.argsort(-values[places], kind="stable")[:count]]


def _text(sentence: str | bytes) -> str:
    """Return a caller's text without a leading byte-order mark, as the readers of files do."""
    if not isinstance(sentence, str | bytes):
        raise TypeError(f"a text is a str or bytes, not {type(sentence).__name__}")
    return (sentence.decode() if isinstance(sentence, bytes) else sentence).removeprefix(_MARK)
