"""Choose compression by suffix. Every reader handles concatenated streams, and raises on any damage."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from functools import partial
from typing import IO, Any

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


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("gz", "gzip"), gzip.open),
    **dict.fromkeys(("zst", "zstd"), partial(pa.CompressedInputStream, compression="zstd")),
    **dict.fromkeys(("bz2", "bzip2"), lambda file: io.BufferedReader(_Streams(file, bz2.BZ2Decompressor))),
    "xz": lambda file: io.BufferedReader(_Streams(file, lzma.LZMADecompressor)),
}
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    **dict.fromkeys(("gz", "gzip"), partial(gzip.compress, compresslevel=4, mtime=0)),
    **dict.fromkeys(("zst", "zstd"), partial(pa.compress, codec="zstd", asbytes=True)),
    **dict.fromkeys(("bz2", "bzip2"), bz2.compress),
    "xz": lzma.compress,
}


def compressor_for(name: str) -> Callable[[bytes], bytes]:
    """Return a function that compresses bytes into one stream, if the name's suffix asks for that."""
    return _COMPRESSORS.get(name.lower().rpartition(".")[2], bytes)
