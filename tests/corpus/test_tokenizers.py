import random
import unicodedata

import pytest

from distlm.config.schema import TokenizerConfig
from distlm.corpus.tokenizers import tokenize


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't stop, 'Élise'...", "Don't stop , ' Élise ' . . ."),
        ("It cost $1,234.50 in 1999.", "It cost $ 1,234.50 in 1999 ."),
        ("cafe\u0301 नमस्ते दुनिया", "café नमस्ते दुनिया"),
        ("don’t co\u00adop\u200bnow", "don't coop now"),
        ("我爱你abc", "我 爱 你 abc"),
        ("<s> a <unk> b</s> <b>", "<s> a <unk> b </s> < b >"),
    ],
)
def test_words(text, tokens):
    assert tokenize(text, TokenizerConfig()) == tokens.split()


def test_folding():
    assert tokenize("Room 101, OK", TokenizerConfig("words", True, True)) == ["room", "000", ",", "ok"]
    assert tokenize("Room\t101,  OK ", TokenizerConfig("whitespace")) == ["Room", "101,", "OK"]


def test_words_loses_nothing_but_white_space():
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(draw.choices("ab É1.,'-_<>/s\t\u00a0我のカ\u0301्😀", k=draw.randrange(20)))
        assert "".join(tokenize(text, TokenizerConfig())) == "".join(
            unicodedata.normalize("NFC", text).split()
        )
