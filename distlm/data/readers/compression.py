"""Choose compression by suffix. Every reader handles concatenated streams, and raises on any damage."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

import pyarrow as pa

_READ_BYTES = 2**16


class _Streams(io.RawIOBase):
    """This replaces `bz2.open` and `lzma.open`, which stop silently at a padded or damaged stream."""

    def __init__(self, source: IO[bytes], start: Callable[[], Any]) -> None:
        self._source, self._start, self._stream = source, start, start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._source.read(_READ_BYTES)):
                        return 0
                self._stream = self._start()
            elif self._stream.needs_input and not (packed := self._source.read(_READ_BYTES)):
                raise EOFError("it ends inside a compressed stream")
            content = self._stream.decompress(packed, len(buffer))
        buffer[: len(content)] = content
        return len(content)


class Compression(NamedTuple):
    signature: bytes
    """Every such file starts with these bytes."""
    open: Callable[[Any], Any]
    compress: Callable[[bytes], bytes]


_GZIP = Compression(b"\x1f\x8b", gzip.open, partial(gzip.compress, compresslevel=4, mtime=0))
_ZSTD = Compression(
    b"\x28\xb5\x2f\xfd",
    partial(pa.CompressedInputStream, compression="zstd"),
    partial(pa.compress, codec="zstd", asbytes=True),
)
_BZIP2 = Compression(
    b"BZh", lambda file: io.BufferedReader(_Streams(file, bz2.BZ2Decompressor)), bz2.compress
)
_XZ = Compression(
    b"\xfd7zXZ\0", lambda file: io.BufferedReader(_Streams(file, lzma.LZMADecompressor)), lzma.compress
)
COMPRESSIONS = {
    "gz": _GZIP,
    "gzip": _GZIP,
    "zst": _ZSTD,
    "zstd": _ZSTD,
    "bz2": _BZIP2,
    "bzip2": _BZIP2,
    "xz": _XZ,
}


def compressor_for(name: str) -> Callable[[bytes], bytes]:
    """Return a function that compresses bytes into one stream, if the name's suffix asks for that."""
    compression = COMPRESSIONS.get(name.lower().rpartition(".")[2])
    return compression.compress if compression else bytes
