import bz2
import gzip
import lzma

import pyarrow as pa
import pytest

from distlm.corpus import readers
from distlm.corpus.readers import read_records
from distlm.errors import UserError

LINES = ["één", "", "two\u2028halves\x0cand more", "last"]
CLEAN = ("\n".join(LINES) + "\n").encode()
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def read(tmp_path, name, content, encoding="utf-8"):
    (tmp_path / name).write_bytes(content)
    return list(read_records(str(tmp_path / name), encoding))


@pytest.mark.parametrize(
    "content",
    [CLEAN, b"\xef\xbb\xbf" + CLEAN, CLEAN.replace(b"\n", b"\r\n"), CLEAN.replace(b"\n", b"\r"), CLEAN[:-1]],
)
def test_ways_of_saving_give_the_same_records(tmp_path, content):
    assert read(tmp_path, "text.txt", content) == LINES


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files(tmp_path, suffix):
    packed = COMPRESSORS[suffix](CLEAN)
    assert read(tmp_path, f"text.TXT.{suffix.upper()}", packed + packed) == LINES + LINES
    with pytest.raises(UserError, match=f"cut.{suffix}.*cut short"):
        read(tmp_path, f"cut.{suffix}", packed[:-9])
    with pytest.raises(UserError, match="misnamed"):
        read(tmp_path, f"plain.{suffix}", CLEAN)


def test_another_encoding(tmp_path):
    assert read(tmp_path, "text.txt", CLEAN.decode().encode("utf-16"), "utf-16") == LINES


def test_an_undecodable_byte_is_found_beyond_the_first_buffer(tmp_path):
    with pytest.raises(UserError, match=r"text.txt, line 5001: .*encoding="):
        read(tmp_path, "text.txt", b"plain words\n" * 5000 + b"caf\xe9\nmore\n")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf16_is_not_misread(tmp_path, encoding):
    with pytest.raises(UserError, match=r"line 1: .*utf-16"):
        read(tmp_path, "text.txt", "plain words\n".encode(encoding))


def test_a_record_may_reach_the_limit_but_not_pass_it(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 5)
    assert read(tmp_path, "text.txt", b"12345\r\nab") == ["12345", "ab"]
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        read(tmp_path, "text.txt", b"12345\n123456\n")
