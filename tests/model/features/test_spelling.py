import numpy as np

from distlm.model.features.spelling import hashed_ngrams


def plain_hashes(word, buckets):
    marked = f"\2{word[:32]}\3"
    for size in (3, 4, 5):
        for start in range(len(marked) - size + 1):
            found = 0
            for character in marked[start : start + size]:
                found = (found + ord(character)) * 0x9E3779B97F4A7C15 % 2**64
            yield (found >> 32) % buckets


def test_hashes_are_those_of_the_stored_format():
    words = ["bird", "a", "", "birds", "é語😀", "long" * 20, "a\0"]
    buckets, sizes = hashed_ngrams(words, 65_536)
    found = [each.tolist() for each in np.split(buckets, np.cumsum(sizes)[:-1])]
    assert found == [list(plain_hashes(word, 65_536)) for word in words]
    assert len(set(found[0]) & set(found[3])) == 6
