"""The words that a model knows, their ids and their counts in the training split."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distlm.config.schema import TokenizerConfig
from distlm.corpus.tokenizers import tokenize
from distlm.errors import DamagedError
from distlm.storage import Folder

END, UNKNOWN = 0, 1
SPECIAL_WORDS = ("</s>", "<unk>")
MARKS = ("<unk>", "<s>", "</s>")
"""Tokens that read as the unknown word: nothing in the text starts or ends a record."""

FILE = "vocabulary.parquet"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Ids 0 and 1 are the end mark and the unknown word. The rest are in order of training count."""

    words: pa.Array
    counts: np.ndarray
    tokenizer: TokenizerConfig

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def ids(self) -> dict[str, int]:
        ids = {word: index for index, word in enumerate(self.words.to_pylist())}
        return ids | dict.fromkeys(MARKS, UNKNOWN)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two vocabularies that turn any text into the same ids."""
        content = json.dumps([asdict(self.tokenizer), self.words.to_pylist()], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int]:
        """A record's ids, with its end mark; nothing for a blank record."""
        ids = [self.ids.get(token, UNKNOWN) for token in tokenize(text, self.tokenizer)]
        return [*ids, END] if ids else []

    def save(self, folder: Folder) -> None:
        sink = pa.BufferOutputStream()
        table = pa.table({"word": self.words, "count": self.counts})
        pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
        folder.put(FILE, sink.getvalue().to_pybytes())

    @classmethod
    def load(cls, folder: Folder, tokenizer: TokenizerConfig) -> "Vocabulary":
        table = _read(folder, ["word", "count"])
        return cls(table["word"].combine_chunks(), table["count"].to_numpy(), tokenizer)


def load_counts(folder: Folder) -> np.ndarray:
    """The counts without the words, which a worker has no use for."""
    return _read(folder, ["count"])["count"].to_numpy()


def log_unigram(counts: np.ndarray) -> np.ndarray:
    """Each word's log probability, with one added to every count."""
    return np.log((counts + 1) / (counts.sum() + len(counts)))


def _read(folder: Folder, columns: list[str]) -> pa.Table:
    def read() -> pa.Table:
        with folder.open(FILE) as source:
            return pq.ParquetFile(source, page_checksum_verification=True).read(columns, use_threads=False)

    try:
        return folder.patiently(read)
    except (OSError, pa.ArrowInvalid) as error:
        raise DamagedError(f"{folder / FILE} is missing or damaged; restore it from a copy") from error
