import random
import unicodedata
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from distlm.data import tokenizers
from distlm.data.tokenizers import Tokenizer
from distlm.data.tokens import as_records
from distlm.data.vocabulary import MARKS, Vocabulary
from distlm.scoring.scorer import CommonWords


def tokenize_all(texts, tokenizer):
    words, indices, lengths = tokenizer(pa.array(texts, pa.large_string()))
    return [words.take(each).to_pylist() for each in np.split(indices, np.cumsum(lengths)[:-1])]


def tokenize(text, tokenizer):
    return tokenize_all([text], tokenizer)[0]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't stop, 'Élise'...", "Don't stop , ' Élise ' . . ."),
        ("It cost $1,234.50 in 1999.", "It cost $ 1,234.50 in 1999 ."),
        ("cafe\u0301 नमस्ते दुनिया", "café नमस्ते दुनिया"),
        ("don’t co\u00adop\u200bnow", "don't coop now"),
        ("ที่นี่ مَرْحَبًا می\u200cروم", "ที่นี่ مَرْحَبًا می\u200cروم"),
        ("\u1100\u1161 a_b x² 3.a a.3 o'9", "가 a_b x ² 3 . a a . 3 o ' 9"),
        ("これはテストです。", "こ れ は テスト で す 。"),
        ("我爱你abc", "我 爱 你 abc"),
        ("<s> a <unk> b</s> <b>", "<s> a <unk> b </s> < b >"),
    ],
)
def test_words(text, tokens):
    assert tokenize(text, Tokenizer()) == tokens.split()


def test_folding():
    assert tokenize("Room 101, OK", Tokenizer("words", True, True)) == ["room", "000", ",", "ok"]
    assert tokenize("Room\t101,  OK ", Tokenizer("whitespace")) == ["Room", "101,", "OK"]


def test_words_loses_nothing_but_white_space():
    draw = random.Random(0)
    texts = [
        "".join(draw.choices("ab É1.,'-_<>/s\t\u00a0我のカ\u0301😀", k=draw.randrange(20)))
        for _ in range(2000)
    ]
    for text, tokens in zip(texts, tokenize_all(texts, Tokenizer()), strict=True):
        assert "".join(tokens) == "".join(unicodedata.normalize("NFC", text).split())


def test_whitespace_agrees_with_python():
    draw, letters = random.Random(0), "aÉΩΣ我  \t\n\r\x0c\x1c\x85\u00a0\u2028\u3000"
    texts = ["".join(draw.choices(letters, k=draw.randrange(12))) for _ in range(2000)]
    assert tokenize_all(texts, Tokenizer("whitespace")) == [text.split() for text in texts]
    texts = [text.replace("我", "").replace("ΣΣ", "Σ") for text in texts]
    assert tokenize_all(texts, Tokenizer("whitespace", True)) == [text.lower().split() for text in texts]


@pytest.mark.parametrize("lowercase", [False, True])
def test_composed_and_decomposed_text_is_alike(lowercase):
    draw, tokenizer = random.Random(0), Tokenizer("words", lowercase)
    texts = ["".join(draw.choices("aÉİǰệ가が≠ ,\u0958", k=draw.randrange(9))) for _ in range(500)]
    decomposed = [unicodedata.normalize("NFD", text) for text in texts]
    assert tokenize_all(decomposed, tokenizer) == tokenize_all(texts, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tokenizer", [Tokenizer("words", True, True), Tokenizer("words"), Tokenizer("whitespace", True)]
)
def test_the_shortcuts_for_short_and_for_long_text_change_nothing(tokenizer, monkeypatch):
    draw = random.Random(0)
    alphabet = [
        *"aB  .,'_1<>/s",
        *map(chr, draw.sample(range(0x80, 0x3200), 40)),
        *"ΑΣé\u0301我のテ²٣😀\u200d",
    ]
    texts = ["".join(draw.choices(alphabet, k=draw.randrange(30))) for _ in range(150)]
    alone = [tokenize(text, tokenizer) for text in texts]
    monkeypatch.setattr("distlm.data.words._SHORT_BYTES", -1)
    assert tokenize_all(texts, tokenizer) == alone

    monkeypatch.setattr(tokenizers, "_PIECE_BYTES", 500)
    pieces = list(tokenizer.in_pieces(pa.array(texts, pa.large_string())))
    assert len(pieces) > 3
    assert [word for each in pieces for word in each.words.take(each.indices).to_pylist()] == [
        word for words in alone for word in words
    ]
    assert sum(each.lengths for each in pieces).tolist() == list(map(len, alone))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["words", "whitespace", "arpa"])
@pytest.mark.parametrize("folds", [False, True])
def test_the_shortcuts_of_scoring_split_text_as_arrow_does(name, folds):
    tokenizer, draw = Tokenizer(name, folds, folds), random.Random(1)
    alphabet = [*"aB  .,'’_1<>/s\t\n\r\x0c", "<unk>", *"ΑΣİẞǅé\u0301\u00a0\u00ad\ufeff我のテ²٣😀\u200d"]
    texts = ["".join(draw.choices(alphabet, k=draw.randrange(9))) for _ in range(600)]
    texts += [f"a{chr(code)}1{chr(code)}" for code in (*range(0x600), *range(0x1E00, 0x2200))]
    expected = tokenize_all(texts, tokenizer)
    words = ["</s>", "<unk>", *sorted({word for each in expected for word in each} - {*MARKS})]
    vocabulary = Vocabulary(pa.array(words, pa.large_string()), np.ones(len(words)), tokenizer)
    for text, tokens in zip(texts, expected, strict=True):
        assert vocabulary.ids_in(text, end=True).tolist() == [*map(vocabulary.id_of, tokens), 0], text
    records = as_records(texts)
    for known in (vocabulary, replace(vocabulary, words=vocabulary.words[:2], counts=np.ones(2))):
        for part in (records, records[700:], records[:0]):
            np.testing.assert_equal(CommonWords(known).ids_and_lengths(part), known.ids_and_lengths(part))


@pytest.mark.parametrize("name", ["words", "whitespace"])
def test_one_text_is_split_as_a_batch_is(name):
    draw, parts = random.Random(0), [*"   .aB1,-_é港'\"", ". ", "'s", "n't", "@-@"]
    texts = ["".join(draw.choices(parts, k=draw.randrange(20))) for _ in range(2000)]
    tokenizer = Tokenizer(name, True, True, rules=tokenizers.RULES)
    assert list(map(tokenizer.split, texts)) == tokenize_all(texts, tokenizer)
