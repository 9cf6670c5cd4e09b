"""Seeded odd words and damaged files. Set DISTLM_FUZZ to multiply the number of cases."""

import os
import random

TIMES = int(os.environ.get("DISTLM_FUZZ", "1"))

_ODD = [
    *"aZé1.-\\<>#|\"'我😀\x01\x1c\x7f\x85\xa0\xad\u2003\u2028\u3000\ufeff\u0301",
    "\\u0020",
    "\\end\\",
    "-1.5",
]
_PIECES = [
    *(bytes([each]) for each in b" \t\n\r\f\v\0\xff\xc3\\=-019"),
    *b"nan inf -inf 1e99 3e38 -3e38 99 256 257 4294967296 <s> </s> <unk> \xef\xbb\xbf \x1f\x8b".split(),
    *(b"9" * digits for digits in (12, 19, 400, 5000)),
]


def odd_words(draw, count, more=""):
    """Return distinct words of odd characters, and of those in `more`."""
    found = {"".join(draw.choices([*_ODD, *more], k=draw.randint(1, 3))) for _ in range(count)}
    return draw.sample(sorted(found), len(found))


def damaged(content, count, more=()):
    """Yield copies with a few bytes or lines replaced, added, moved or lost."""
    draw = random.Random(0)
    for _ in range(count * TIMES):
        found = content
        for _ in range(draw.choice([1, 1, 2, 4])):
            at, lines = draw.randrange(len(found) + 1), found.split(b"\n")
            line, other = (draw.randrange(len(lines)) for _ in range(2))
            match draw.randrange(8):
                case 0:
                    found = b"\n".join([*lines[:line], lines[other], *lines[line + draw.randrange(2) :]])
                case 1:
                    lines[line], lines[other] = lines[other], lines[line]
                    found = b"\n".join(lines)
                case 2:
                    found = found[:at] + found[at + draw.choice([1, 2, 10, 1000]) :]
                case _:
                    found = found[:at] + draw.choice([*_PIECES, *more]) + found[at + draw.randrange(3) :]
        yield found
