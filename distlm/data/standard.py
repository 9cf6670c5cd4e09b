"""Standard corpora are read from an archive, a folder or a download, and checked against their known text."""

import gzip
import hashlib
import http.client
import io
import itertools
import logging
import os
import posixpath
import re
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from distlm import __version__
from distlm.errors import UserError
from distlm.store.folder import Folder, redact

_DAMAGE = zipfile.BadZipFile, tarfile.TarError, zlib.error, gzip.BadGzipFile, EOFError, RuntimeError
_MAX_BYTES = 64 * 2**20  # The largest archive has 33 MiB, and the largest text 13 MiB.
_TIMEOUT_SECONDS = 30
_BROWN_VALID_FROM, _BROWN_TEST_FROM = 800_000, 1_000_000
_AS_PUBLISHED = "tokenizer=whitespace", "split.keep_copies=true"

Splits = dict[str, str]


log = logging.getLogger(__name__)


def _one_file_each(files: dict[str, bytes]) -> Splits:
    """Put one space between tokens and end every line, so that copies which differ only there agree."""
    lines = {
        name: files[name].decode().removeprefix("\ufeff").removesuffix("\n").split("\n")
        for name in ("train", "valid", "test")
    }
    return {name: "".join(" ".join(line.split()) + "\n" for line in own) for name, own in lines.items()}


def _brown_splits(files: dict[str, bytes]) -> Splits:
    """Drop the tags, put a paragraph on each line, and split as nearly like the paper as the text allows."""
    paragraphs, start = {name: list[str]() for name in ("train", "valid", "test")}, 0
    for name in sorted(files):
        for tokens in filter(None, map(str.split, re.split(r"\n\s*\n", files[name].decode("latin-1")))):
            split = "train" if start < _BROWN_VALID_FROM else "valid" if start < _BROWN_TEST_FROM else "test"
            paragraphs[split].append(" ".join(token.rpartition("/")[0] for token in tokens))
            start += len(tokens) + 1  # This counts the words and the end mark.
    return {split: "\n".join(lines) for split, lines in paragraphs.items()}


class Corpus(NamedTuple):
    name: str
    title: str
    url: str
    settings: tuple[str, ...]
    member: str
    """This pattern matches the names of the files to read. Its group gives each a key."""
    split: Callable[[dict[str, bytes]], Splits]
    sha256: str
    """This is the hash of the three splits' text, so that a repacked archive still passes."""

    def splits(self, source: str | None) -> Splits:
        """Return each split's text, a record on each line. `source` is a path, a URI or a web address."""
        source = source or self.url
        if is_address(source):
            cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            cached = Folder(cache) / f"distlm/{self.name}{posixpath.splitext(self.url)[1]}"
            if cached.is_file() and (found := self._verified(cached)):
                return found
            if found := self._verified(content := self._download(source)):
                cached.put("", content)
        elif (place := Folder(source)).exists():
            found = self._verified(place)
        else:
            raise UserError(
                f"{place} is not a file or a folder; give {self.title}, or leave it out to download it"
            )
        if not found:
            raise UserError(
                f"{redact(source)} is not {self.title}, or is damaged; "
                f"give the archive from {self.url}, or the very folder that holds its files"
            )
        return found

    def _verified(self, source: Folder | bytes) -> Splits | None:
        """Return the splits, or None if the source cannot be read as this corpus or has other text."""
        try:
            splits = self.split(self._files(source))
        except (*_DAMAGE, ValueError, KeyError):
            return None
        digest = hashlib.sha256("\n".join(splits.values()).encode()).hexdigest()
        return splits if digest == self.sha256 else None

    def _files(self, source: Folder | bytes) -> dict[str, bytes]:
        """Read the corpus's files, up to a limit on their total size."""
        if isinstance(source, Folder) and source.is_folder():
            openers = {name: (source / name).stream for name in source.names() if source.is_file(name)}
            return self._read(openers)
        content = io.BytesIO(source if isinstance(source, bytes) else _start_of(source.stream()))
        if zipfile.is_zipfile(content):
            with zipfile.ZipFile(content) as zipped:
                return self._read({name: partial(zipped.open, name) for name in zipped.namelist()})
        content.seek(0)
        with tarfile.open(fileobj=content) as tar:
            members = itertools.takewhile(lambda member: member.offset + member.size < 4 * _MAX_BYTES, tar)
            return self._read(
                {file.name: partial(tar.extractfile, file) for file in members if file.isfile()}
            )

    def _read(self, openers: Mapping[str, Callable[[], Any]]) -> dict[str, bytes]:
        files, left = {}, _MAX_BYTES
        for name, opener in openers.items():
            if found := re.fullmatch(rf"(?:.*/)?{self.member}(\.gz)?", name):
                with opener() as stream:
                    files[found[1]] = (gzip.GzipFile(fileobj=stream) if found[2] else stream).read(left)
                left -= len(files[found[1]])
        return files

    def _download(self, url: str) -> bytes:
        log.info("downloading %s", redact(url))
        try:
            # Some hosts refuse urllib's own User-Agent.
            request = urllib.request.Request(url, headers={"User-Agent": f"distlm/{__version__}"})
            return _start_of(urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS))
        except (OSError, ValueError, http.client.HTTPException) as error:
            command = f"distlm prepare --corpus {self.name} {posixpath.basename(self.url)}"
            cure = f"fetch it another way, and give its path: {command}"
            raise UserError(f"cannot download {redact(url)} ({error}); {cure}") from error


def _start_of(stream: Any) -> bytes:
    with stream:
        return bytes(stream.read(_MAX_BYTES))


def is_address(source: str) -> bool:
    return source.startswith(("http://", "https://"))


BROWN = Corpus(
    "brown",
    "NLTK's Brown corpus",
    "https://raw.githubusercontent.com/nltk/nltk_data/gh-pages/packages/corpora/brown.zip",
    (*_AS_PUBLISHED, "vocab.min_count=4", "vocab.count_on=all"),
    r"(c[a-r]\d\d)",
    _brown_splits,
    "adc98f70ff327b25200bb18c0692e4fe110ba13253da6ddd1291cf9cc749666a",
)
_PTB = Corpus(
    "ptb",
    "Mikolov's Penn Treebank",
    "http://www.fit.vutbr.cz/~imikolov/rnnlm/simple-examples.tgz",
    (*_AS_PUBLISHED, "vocab.min_count=1"),
    r"(?:ptb\.)?(train|valid|test)\.txt",
    _one_file_each,
    "e34b9dcf95d025cac61fe3455bdad6b0d501dd016fb3ab46da07ed5c0fec1000",
)
_WIKITEXT2 = Corpus(
    "wikitext2",
    "WikiText-2 in its tokenized form",
    "https://wikitext.smerity.com/wikitext-2-v1.zip",
    (*_AS_PUBLISHED, "vocab.min_count=1", "keep_blank=true"),
    r"(?:wiki\.)?(train|valid|test)\.(?:tokens|txt)",
    _one_file_each,
    "9ca8ce78f2be5c4ae1da168cbc9703d86c271f59910c33191848771ab7041061",
)
CORPORA = {corpus.name: corpus for corpus in (BROWN, _PTB, _WIKITEXT2)}
