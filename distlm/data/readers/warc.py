"""Read the pages of Common Crawl's WET files, which are WARC archives of extracted text."""

from collections.abc import Iterator
from typing import IO, Any

from distlm.data.readers import spans
from distlm.data.readers.lines import decoded, is_text
from distlm.data.readers.spans import Reading, Row

_HEADERS = {"id": "WARC-Record-ID", "url": "WARC-Target-URI", "date": "WARC-Date"}


def pages(reading: Reading) -> Iterator[Row]:
    reading.columns.update((*_HEADERS, "text"))
    number = 0
    with reading.explain_damage(lambda: max(number, 1)), reading.span.bytes() as stream:
        for number, record in enumerate(_records(stream), 1):
            if record.rec_type in ("response", "resource"):
                reading.refuse(number, "this is a page as it was served; give the crawl's WET files of text")
            content = record.raw_stream.read(spans.MAX_RECORD_CHARACTERS + 1)
            has_length = record.rec_headers.get_header("Content-Length")
            if not has_length or len(content) < min(record.length, spans.MAX_RECORD_CHARACTERS):
                raise EOFError("it ends inside a record")
            if record.rec_type == "conversion":
                text, cells = decoded(reading, content).strip("\r\n"), {}
                if len(content) > spans.MAX_RECORD_CHARACTERS:
                    reading.reject_as_long(number)
                elif is_text(reading, number, text):
                    cells = {key: record.rec_headers.get_header(name) for key, name in _HEADERS.items()}
                yield (text, cells | {"text": text}) if cells else (None, None)


def _records(stream: IO[bytes]) -> Iterator[Any]:
    from warcio.archiveiterator import ArchiveLoadFailed, WARCIterator  # This takes 80 ms.

    try:
        yield from WARCIterator(stream, no_record_parse=True)
    except ArchiveLoadFailed as error:
        raise EOFError("this is not WARC") from error
    stream.read(1)  # The library takes a compressed stream that is cut short for one that has ended.
