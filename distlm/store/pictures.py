"""Turn figures into files. A lone picture ends with a seal, by which distlm knows it as its own."""

import hashlib
import io
import re
from typing import Any

from matplotlib.figure import Figure
from matplotlib.text import Text

from distlm.tables import printable

_SEAL = "<!-- distlm {} -->\n"
"""This is a comment in SVG. Readers of PNG and PDF ignore it, as it follows their end marks."""


def rendered(figure: Figure, kind: str, **options: Any) -> bytes:
    """Return a picture of the format `kind`, with escapes for the characters that it cannot hold."""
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


def sealed(picture: bytes) -> bytes:
    return picture + _SEAL.format(hashlib.sha256(picture).hexdigest()).encode()


def is_sealed(content: bytes) -> bool:
    """Say whether `sealed` gave this content, and nothing has changed it since."""
    return content == sealed(content[: -len(sealed(b""))])
