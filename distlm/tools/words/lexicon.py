"""Look words up for `distlm neighbors`, in the network and in a corpus if there is one."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from distlm.config.schema import ReadingConfig
from distlm.data.inputs import input_files
from distlm.data.readers import read_records
from distlm.data.readers.forms import as_trained
from distlm.data.readers.spans import Reading, Span
from distlm.data.tokens import as_records
from distlm.data.vocabulary import FILE as VOCABULARY
from distlm.errors import UserError
from distlm.model.inference import NeuralModel
from distlm.model.new_words import guess_features, spelling_features
from distlm.store.folder import Folder
from distlm.tools.words.senses import Occurrence, Sense, contexts_of, occurrences, senses
from distlm.tools.words.vectors import WordVectors

log = logging.getLogger(__name__)


class Lexicon:
    def __init__(
        self,
        network: NeuralModel,
        side: str,
        words: Sequence[str],
        corpus: str | None,
        reading: ReadingConfig,
    ) -> None:
        self._network, self._side, self._corpus, self._reading = network, side, corpus, reading
        self._vocabulary, self.space = network.vocabulary, WordVectors.of(network, side)
        self._words = list(dict.fromkeys(map(self._token, words)))

    def with_words(self) -> tuple[WordVectors, list[int]]:
        """Return the vectors, extended with guesses for new words, and each requested word's id."""
        known = self._vocabulary.ids
        if not (new := [word for word in self._words if word not in known]):
            return self.space, [known[word] for word in self._words]
        if self._side != "input":
            raise UserError(
                f"{new[0]!r} is not in the model's vocabulary, so it has no output row; drop --vectors"
            )
        found = self._occurrences(new) if self._corpus else {}
        values = np.vstack([self.space.values, *(self._guess(word, found.get(word, [])) for word in new)])
        ids = [
            known[word] if word in known else len(self._vocabulary) + new.index(word) for word in self._words
        ]
        return replace(self.space, values=values, new_words=new), ids

    def senses(self, count: int, shown: int) -> dict[str, list[Sense]]:
        found = self._occurrences(self._words)
        for word, uses in found.items():
            if len(uses) < count:
                raise UserError(
                    f"--corpus has {word!r} {len(uses)} times, too few for {count} senses; "
                    "give more text, or lower --senses"
                )
        return {word: senses(uses, self._network, count, shown) for word, uses in found.items()}

    def _token(self, word: str) -> str:
        """Return the word as written if the model knows it, and otherwise as the tokenizer reads it."""
        if word in self._vocabulary.ids:
            return word
        tokens = self._vocabulary.tokenizer(as_records([word]))
        if len(tokens.indices) != 1:
            raise UserError(f"{word!r} is {len(tokens.indices)} tokens to this model; give one")
        return str(tokens.words[tokens.indices[0]].as_py())

    def _guess(self, word: str, found: list[Occurrence]) -> np.ndarray:
        if found:
            log.info("%r is new, and is guessed from %d of its contexts", word, len(found))
            contexts = contexts_of(found, self._network)
            return guess_features(self._network, contexts, [word] * len(found)).mean(0)
        if not self._network.stored.config.subwords:
            cure = " or in --corpus; give text" if self._corpus else "; add --corpus FILE, with text"
            raise UserError(f"{word!r} is not in the model's vocabulary{cure} that has it")
        log.info("%r is new, and is guessed from its spelling alone", word)
        return spelling_features(self._network, [word])[0]

    def _occurrences(self, words: list[str]) -> dict[str, list[Occurrence]]:
        return occurrences(words, self._records(), self._vocabulary, self._network.order)

    def _records(self) -> Iterator[pa.Array]:
        if (corpus := Folder(str(self._corpus))).is_file(VOCABULARY):
            raise UserError(f"--corpus {corpus} is prepared data or a model; give the text itself")
        config = as_trained(self._reading, self._vocabulary.reading)
        for file in input_files([str(self._corpus)]):
            yield from read_records(Reading(Span.of(file, config), config))
