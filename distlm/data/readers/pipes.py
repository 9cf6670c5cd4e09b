"""Read the lines that a pipe has delivered, without waiting for those that it has not."""

import codecs
import io
import select
import time
from typing import Any

_FAST_CHARACTERS_A_SECOND = 10**7
_READ_BYTES = 2**16


class PipeText:
    """This stands in for `io.TextIOWrapper`, whose `read` would wait until it had the whole size."""

    def __init__(self, stream: Any, encoding: str, errors: str) -> None:
        self._stream, self._text, self._has_ended = stream, "", False
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
        self.has_paused = False
        """This says whether the last `read` returned early because the writer had paused."""

    def read(self, size: int) -> str:
        """Return `size` characters, or only the whole lines that have come if the writer pauses first.

        The patience grows with the text that has come. A lone line therefore waits for microseconds, while a
        fast writer has time to refill the pipe, which holds much less than a batch.
        """
        self._wait_for_line(size)
        started, self.has_paused = time.monotonic(), False
        while len(self._text) < size and not self._has_ended:
            patience = started + len(self._text) / _FAST_CHARACTERS_A_SECOND - time.monotonic()
            if not select.select([self._stream], [], [], max(patience, 0))[0]:
                self.has_paused = True
                return self._take(self._text.rfind("\n") + 1)
            self._receive()
        if self._has_ended:
            return self._take(size)
        return self._take(self._text.rfind("\n", 0, size) + 1 or size)

    def readline(self, size: int) -> str:
        self._wait_for_line(size)
        return self._take(self._text.find("\n", 0, size) + 1 or size)

    def _wait_for_line(self, size: int) -> None:
        searched = 0
        while self._text.find("\n", searched) < 0 and len(self._text) < size and not self._has_ended:
            searched = len(self._text)
            self._receive()

    def _receive(self) -> None:
        content = self._stream.read1(_READ_BYTES)
        self._has_ended = not content
        self._text += self._decoder.decode(content, self._has_ended)

    def _take(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken
