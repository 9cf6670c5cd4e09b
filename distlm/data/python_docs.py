"""Make a corpus of the installed Python's own documentation, which needs no download."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_PROSE = re.compile(r"(?:[A-Za-z]+[,.]? ){3}")


def paragraphs() -> Iterator[str]:
    """Yield each distinct paragraph of prose in the language reference and the library's docstrings."""
    seen = set()
    for text in (*topics.values(), *_docstrings(Path(sysconfig.get_path("stdlib")))):
        for block in re.split(r"\n\s*\n", text):
            paragraph = " ".join(block.split())
            is_prose = _PROSE.search(paragraph) and ">>>" not in paragraph and paragraph.isprintable()
            if is_prose and paragraph not in seen:
                seen.add(paragraph)
                yield paragraph


def _docstrings(folder: Path) -> Iterator[str]:
    """Yield a folder's docstrings by parsing, because importing some modules opens a window."""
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
