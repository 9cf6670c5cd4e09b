"""Choose compression by suffix. Every reader handles concatenated streams, and raises on any damage."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_READ_BYTES = 2**16


class _Streams(io.RawIOBase):
    """This replaces the libraries' `open`, which may stop silently at a padded or damaged stream."""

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


def _in_streams(start: Callable[[], Any]) -> Callable[[Any], Any]:
    return lambda file: io.BufferedReader(_Streams(file, start), _READ_BYTES)


_ANY_WINDOW = {int(zstd.DecompressionParameter.window_log_max): 31}  # Large dumps use `zstd --long=31`.
_GZIP = Compression(b"\x1f\x8b", gzip.open, partial(gzip.compress, compresslevel=4, mtime=0))
_ZSTD = Compression(
    b"\x28\xb5\x2f\xfd", _in_streams(partial(zstd.ZstdDecompressor, options=_ANY_WINDOW)), zstd.compress
)
_BZIP2 = Compression(b"BZh", _in_streams(bz2.BZ2Decompressor), bz2.compress)
_XZ = Compression(b"\xfd7zXZ\0", _in_streams(lzma.LZMADecompressor), lzma.compress)
COMPRESSIONS = {"gz": _GZIP, "zst": _ZSTD, "bz2": _BZIP2, "xz": _XZ}
COMPRESSIONS |= {"gzip": _GZIP, "zstd": _ZSTD, "bzip2": _BZIP2}
DAMAGE = lzma.LZMAError, zlib.error, zstd.ZstdError


def compressor_for(name: str) -> Callable[[bytes], bytes]:
    """Return a function that compresses bytes into one stream, if the name's suffix asks for that."""
    compression = COMPRESSIONS.get(name.lower().rpartition(".")[2])
    return compression.compress if compression else bytes
