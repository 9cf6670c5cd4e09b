"""Read the Brown corpus from NLTK's archive, and split it as nearly like the paper as its text allows."""

import hashlib
import http.client
import io
import logging
import os
import re
import urllib.request
import zipfile
import zlib
from pathlib import Path

from distlm.errors import UserError
from distlm.store.folder import Folder, redact

URL = "https://raw.githubusercontent.com/nltk/nltk_data/gh-pages/packages/corpora/brown.zip"
SETTINGS = ("tokenizer=whitespace", "vocab.min_count=4", "vocab.count_on=all")

_TEXT_SHA256 = "adc98f70ff327b25200bb18c0692e4fe110ba13253da6ddd1291cf9cc749666a"
_VALID_FROM, _TEST_FROM = 800_000, 1_000_000
_MAX_BYTES = 32 * 2**20  # The archive is 3 MiB, and unpacks to 10 MiB.
_MEMBER = re.compile(r"(?:.*/)?(c[a-r]\d\d)")
_TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


def splits(archive: str | None) -> dict[str, str]:
    """Return each split's text, one paragraph a line. `archive` is a path, a URI or a web address."""
    found, start = {name: list[str]() for name in ("train", "valid", "test")}, 0
    for paragraph in _paragraphs(archive or URL):
        found["train" if start < _VALID_FROM else "valid" if start < _TEST_FROM else "test"].append(paragraph)
        start += paragraph.count(" ") + 2  # This counts the words and the end mark.
    return {name: "\n".join(paragraphs) for name, paragraphs in found.items()}


def is_address(archive: str) -> bool:
    return archive.startswith(("http://", "https://"))


def _paragraphs(archive: str) -> list[str]:
    if not is_address(archive):
        if not (place := Folder(archive)).is_file():
            raise UserError(f"{place} is not a file; give NLTK's brown.zip, or leave it out to download it")
        content = _read(place)
    else:
        cached = Folder(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distlm/brown.zip"
        if cached.is_file() and (paragraphs := _verified_paragraphs(_read(cached))):
            return paragraphs
        content = _download(archive)
        if _verified_paragraphs(content):
            cached.put("", content)
    if not (paragraphs := _verified_paragraphs(content)):
        raise UserError(f"{redact(archive)} is not NLTK's Brown corpus, or is damaged; get it from {URL}")
    return paragraphs


def _read(place: Folder) -> bytes:
    with place.stream() as stream:
        return stream.read(_MAX_BYTES)


def _download(url: str) -> bytes:
    log.info("downloading %s", redact(url))
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read(_MAX_BYTES))
    except (OSError, ValueError, http.client.HTTPException) as error:
        cure = "fetch it another way, and give its path: distlm prepare --corpus brown brown.zip"
        raise UserError(f"cannot download {redact(url)} ({error}); {cure}") from error


def _verified_paragraphs(content: bytes) -> list[str] | None:
    """Return the untagged paragraphs, or None if the text is wrong. A repacked archive still passes."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {
                found[1]: each for each in archive.infolist() if (found := _MEMBER.fullmatch(each.filename))
            }
            if sum(each.file_size for each in members.values()) > _MAX_BYTES:
                return None
            texts = [archive.read(members[name]).decode("latin-1") for name in sorted(members)]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        return None
    paragraphs = [
        " ".join(token.rpartition("/")[0] for token in tokens)
        for text in texts
        for tokens in map(str.split, re.split(r"\n\s*\n", text))
        if tokens
    ]
    digest = hashlib.sha256("\n".join(paragraphs).encode()).hexdigest()
    return paragraphs if digest == _TEXT_SHA256 else None
