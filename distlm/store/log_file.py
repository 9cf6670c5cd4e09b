"""A log file grows at its end, also on an object store, which cannot append.

There, new content goes into small objects in the folder `NAME.tail`, each named by its offset in the file.
`consolidate` moves them into the file itself.
"""

from contextlib import suppress

from distlm.store.folder import Folder

PART_BYTES = 2**16


class LogFile:
    """One process may write the file, starting with `replace`, while any number read it."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._tail = folder, name, folder / f"{name}.tail"
        self._size, self._last_part = 0, b""

    @property
    def has_tail(self) -> bool:
        """Say whether this writer has left content outside the file itself."""
        return bool(self._last_part)

    def read(self, offset: int = 0) -> bytes:
        while True:
            parts, content = self._parts(), b""
            with suppress(FileNotFoundError):
                content = self._folder.get(self._name, offset)
            with suppress(FileNotFoundError):  # A part has gone, so the file itself now has its content.
                for part, following in zip(parts, [*parts[1:], "inf"], strict=False):
                    if int(part) <= (position := offset + len(content)) < float(following):
                        content += self._tail.get(part, position - int(part))
                return content

    def append(self, content: bytes) -> None:
        if self._folder.is_local:
            return self._folder.append(self._name, content)
        kept = self._last_part if len(self._last_part) < PART_BYTES else b""
        self._tail.put(f"{self._size - len(kept):015}", kept + content)
        self._size, self._last_part = self._size + len(content), kept + content

    def replace(self, content: bytes) -> None:
        self.consolidate()  # Otherwise a reader could join old parts to the new content.
        self._folder.put(self._name, content)
        self._size = len(content)

    def consolidate(self) -> None:
        if self._parts():
            self._folder.put(self._name, self.read())
            self._tail.delete("")
        self._last_part = b""

    def _parts(self) -> list[str]:
        return [name for name in self._tail.names() if name.isdecimal()]
