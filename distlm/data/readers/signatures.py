"""Open a file of model parameters, whose first bytes say more about its compression than its name does."""

from dataclasses import replace

from distlm.config.schema import ReadingConfig
from distlm.data.readers.spans import Reading, Span
from distlm.store.folder import Entry

_SIGNATURES = {b"\x1f\x8b": "gz", b"\x28\xb5\x2f\xfd": "zst", b"BZh": "bz2", b"\xfd7zXZ\0": "xz"}


def whole_file(file: Entry, encoding: str = "utf-8") -> Reading:
    """Return a reading of the file's lines, decompressed if it starts with a compressor's signature."""
    config = ReadingConfig(format="text", encoding=encoding)
    named = Span.of(file, config)
    start = Reading(replace(named, compression=None), config).first_bytes()
    found = next((name for mark, name in _SIGNATURES.items() if start.startswith(mark)), named.compression)
    return Reading(replace(named, compression=found), config)
