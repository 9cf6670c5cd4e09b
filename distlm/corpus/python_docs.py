"""A corpus that needs no download: the installed Python's own documentation."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

_SKIPPED_FOLDERS = {
    "cluster-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "__pycache__",
}
_PROSE = re.compile(r"(?:[A-Za-z]+[,.]? ){3}")


def paragraphs() -> Iterator[str]:
    """Each distinct paragraph of prose in the language reference and the standard library's docstrings."""
    seen = set()
    for text in (*topics.values(), *_docstrings(Path(sysconfig.get_path("stdlib")))):
        for block in re.split(r"\n\s*\n", text):
            paragraph = " ".join(block.split())
            is_prose = _PROSE.search(paragraph) and ">>>" not in paragraph and paragraph.isprintable()
            if is_prose and paragraph not in seen:
                seen.add(paragraph)
                yield paragraph


def _docstrings(folder: Path) -> Iterator[str]:
    """Sources are parsed, not imported: importing some of them opens a window or a browser."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and path.name not in _SKIPPED_FOLDERS:
            yield from _docstrings(path)
        elif path.suffix == ".py":
            with warnings.catch_warnings(action="ignore"):
                try:
                    module = ast.parse(path.read_bytes())
                except (SyntaxError, ValueError, OSError):
                    continue
            yield from _documented(module)


def _documented(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _documented(child)
