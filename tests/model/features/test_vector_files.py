"""Files of word vectors in every form, with odd words, and damaged."""

import gzip
import random

import numpy as np
import pyarrow as pa
import pytest
from gensim.models import KeyedVectors

from distlm.data.tokenizers import Tokenizer
from distlm.data.vocabulary import Vocabulary
from distlm.errors import UserError
from distlm.model.features import given
from distlm.model.features.given import read_vectors
from distlm.store.folder import Folder
from distlm.tools.words.vectors import WordVectors

from fuzzing import TIMES, damaged, odd_words

TEA = np.array([0.5, -2], "<f4").tobytes()


def vocabulary_of(*words):
    return Vocabulary(pa.array(["</s>", "<unk>", *words]), np.ones(len(words) + 2), Tokenizer())


def read(folder, content, vocabulary, width=2):
    (folder / "vectors").write_bytes(content)
    return read_vectors(Folder(folder / "vectors"), vocabulary, width)


@pytest.mark.parametrize(
    "content",
    [
        b" 0.3 4\ntea 0.5 -2\n",
        b"2 2\ntea 0.5 -2 \n 3 4 \n",
        b"\xef\xbb\xbf1 2\r\ntea\t5e-1\t-2.\r\n",
        b"\xef\xbb\xbftea 0.5 -2\r\n",
        b". . . 3 4\n  tea 0.5 -2",
        b"tea\xc2\xa0 3 4\ntea\x0c 3 4\n\xc2\x85 3 4\ntea 0.5 -2",
        b"1 2\ntea " + TEA,
        b"3 2\n 12345678\ncaf\xc3 \n\n\n\n    \ntea " + TEA + b"\n",
        gzip.compress(b"1 2\r\ntea " + TEA + b"\n", mtime=0),
    ],
)
def test_every_form_gives_the_vector(tmp_path, content):
    found = read(tmp_path, content, vocabulary_of("tea"))
    assert (found.words.tolist(), found.values.tolist()) == ([2], [[0.5, -2]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"2 2\ntea " + TEA + b"\nmilk " + TEA[:-1], "declares 2 vectors and has 1"),
        (b"1 2\ntea " + TEA + b"\nmilk " + TEA, "declares 1 vectors and has more"),
        (b"9" * 30 + b" 2\ntea " + TEA, "and has 1;"),
        (b"1 99999999999\ntea " + TEA, "vectors of 99999999999 numbers"),
        (b"1 2\ntea \0\0\0\0\0\0\xc0\x7f", "vector 1, 'tea': a number is not finite"),
        (b"1 2\ntea [0.5, 2]", "line 2, 'tea'"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, vocabulary_of("tea"))


@pytest.mark.parametrize("binary", [False, True])
def test_odd_words_come_back_from_our_files_and_from_gensims(tmp_path, binary, monkeypatch):
    monkeypatch.setattr(given, "_READ_BYTES", 128)
    for seed in range(10 * TIMES):
        draw = random.Random(seed)
        vocabulary, width = vocabulary_of(*odd_words(draw, 40, " \t\n\r\f\0")), draw.choice([1, 2, 50])
        values = np.random.RandomState(seed).randn(len(vocabulary), width).astype(np.float32)
        content = b"".join(WordVectors(vocabulary, values).as_word2vec(binary))
        assert np.array_equal(read(tmp_path, content, vocabulary, width).values, values)

        words = [word for word in odd_words(draw, 40, "\f") if "\\u" not in word and word[0] != "\ufeff"]
        theirs = KeyedVectors(width)
        theirs.add_vectors(words, np.random.RandomState(seed).randn(len(words), width))
        theirs.save_word2vec_format(tmp_path / "theirs", binary=binary)
        found = read_vectors(Folder(tmp_path / "theirs"), vocabulary_of(*words), width)
        assert np.array_equal(found.values, theirs.vectors)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("binary", [False, True])
def test_a_damaged_file_gives_vectors_or_a_users_error(tmp_path, binary):
    vocabulary, errors, results = vocabulary_of("tea", "thé"), [], []
    whole = b"".join(WordVectors(vocabulary, np.arange(8).reshape(4, 2) / 7).as_word2vec(binary))
    for content in damaged(whole, 300):
        try:
            results.append(read(tmp_path, content, vocabulary).values)
        except UserError as error:
            errors.append(str(error).encode())
    assert min(len(results), len(errors)) > 10
    assert all(each.shape[1] == 2 and np.isfinite(each).all() for each in results)
    assert all(len(each) < 1000 and b"\n" not in each for each in errors)
