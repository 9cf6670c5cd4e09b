"""Write tables and pictures where the user's own files may be, and replace only what distlm wrote.

A file is distlm's if its hash is the one that was noted. A folder of results has the hashes in a ledger. A
lone picture carries its own in a seal at its end, so that nothing else appears in the user's folder.
"""

import hashlib
import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distlm.errors import UserError
from distlm.store.digests import sha256_of
from distlm.store.folder import Folder
from distlm.tables import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEDGER = ".distlm-ledger.json"
_SEAL = "<!-- distlm {} -->\n"
"""This is a comment in SVG. Readers of PNG and PDF ignore it, as it follows their end marks."""


class ResultFolder(Folder):
    """This folder replaces and deletes only the files that distlm wrote, and refuses to touch any other."""

    def __init__(
        self, folder: Folder, names: Sequence[str], option: str = "--out", later: Sequence[str] = ()
    ) -> None:
        """Refuse now if any of `names` is the user's.

        `later` are names that other code writes after the first of `names`, and which must be free till then.
        """
        super().__init__(folder.location)
        self._shown, self._option = str(folder), option
        if self._ledger().keys().isdisjoint(names):
            names = [*names, *later]
        for name in names:
            self._own_hashes(name)

    def put(self, name: str, content: bytes, *, durable: bool = True) -> None:
        # The ledger goes first and has both hashes, so that a kill leaves a known file.
        hashes = [*self._own_hashes(name), hashlib.sha256(content).hexdigest()]
        (self / LEDGER).put_json("", self._ledger() | {name: hashes})
        super().put(name, content, durable=durable)

    def delete(self, name: str) -> None:
        self._own_hashes(name)
        super().delete(name)

    def _ledger(self) -> dict[str, list[str]]:
        return self.get_json(LEDGER) if self.is_file(LEDGER) else {}

    def _own_hashes(self, name: str) -> list[str]:
        """Return the file's hash, or none if the name is free."""
        if not self.exists(name):
            return []
        if self.is_file(name) and (digest := sha256_of(self / name)) in self._ledger().get(name, ()):
            return [digest]
        raise not_replaced(self / name, self._option)


def adopt(folder: Folder, names: Sequence[str]) -> None:
    """Start a ledger with the files that are known to be from a release that kept none."""
    folder.put_json(LEDGER, {name: [sha256_of(folder / name)] for name in names if folder.is_file(name)})


def not_replaced(file: Folder, option: str = "--out") -> UserError:
    cure = f"move such files away, or choose another {option}"
    return UserError(f"{file} exists, and distlm has no record of writing what it holds; {cure}")


def sealed(picture: bytes) -> bytes:
    return picture + _SEAL.format(hashlib.sha256(picture).hexdigest()).encode()


def is_sealed(content: bytes) -> bool:
    """Say whether `sealed` gave this content, and nothing has changed it since."""
    return content == sealed(content[: -len(sealed(b""))])


def rendered(figure: "Figure", kind: str, **options: Any) -> bytes:
    """Return a picture of the format `kind`, with escapes for the characters that it cannot hold."""
    from matplotlib.text import Text  # Tables do not wait for this import.

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if (escaped := list(map(_drawable, labels))) != labels:  # An axis sets its labels again as it draws.
            axis.set_ticks(axis.get_ticklocs(), escaped)
    for text in figure.findobj(Text):
        text.set_text(_drawable(text.get_text()))
    figure.savefig(picture := io.BytesIO(), format=kind, **options)
    return picture.getvalue()


def _drawable(text: str) -> str:
    """XML also forbids two non-characters, and the surrogates that stand for a file name's invalid bytes."""
    text = "\n".join(map(printable, text.split("\n")))
    return re.sub(r"[\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)
