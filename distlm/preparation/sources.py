"""Decide which files go to which split."""

import logging
import posixpath
import re
from collections.abc import Mapping, Sequence

from distlm.config.schema import ReadingConfig
from distlm.corpus.dataset import SPLITS
from distlm.corpus.inputs import Finder, first_few
from distlm.corpus.readers.spans import Span
from distlm.errors import UserError
from distlm.store.folder import Folder

SHARD = re.compile(rf"({'|'.join(SPLITS)})-\d{{5,}}\.parquet")
OUTPUT = re.compile(rf"{SHARD.pattern}|vocabulary\.parquet|tokenizer\.json|manifest\.json")

_HELD_OUT = frozenset(["valid", "validation", "val", "dev", "devtest", "test", "testing", "eval", "heldout"])
_TRAINING = frozenset(["train", "training"])

log = logging.getLogger(__name__)


class Sources:
    """This lists each split's files. Repeated files, and those that `prepare` wrote, are left out."""

    def __init__(
        self, inputs: Sequence[str], held_out: Mapping[str, str], out: Folder, config: ReadingConfig
    ) -> None:
        if not inputs:
            raise UserError("there is no input; give at least one file")
        self.paths = {**{name: [path] for name, path in held_out.items()}, "train": list(inputs)}
        self._finder, named = Finder(), {Folder(path).identity for path in inputs}
        outputs = filter(OUTPUT.fullmatch, out.names())
        taken: dict[str, str | None] = {(out / name).identity: None for name in outputs}
        self.spans: dict[str, list[Span]] = {split: [] for split in self.paths}
        for split, paths in self.paths.items():
            for file in (each for path in paths for each in self._finder.files(path)):
                if (identity := file.place.identity) not in taken:
                    taken[identity] = split
                    self.spans[split].append(Span.of(file, config))
                elif split == "train" and identity in named and taken[identity] in held_out:
                    cure = "leave it out of the inputs"
                    raise UserError(f"{file.place} is both training text and --{taken[identity]}; {cure}")
                elif split != "train" and taken[identity] in held_out:
                    self.spans[split].append(Span.of(file, config))

    def report(self) -> None:
        """Say which files were left out, and which may have been read by mistake."""
        self._finder.report([span.file for spans in self.spans.values() for span in spans])
        if held_out := _named_as_held_out([span.file.place for span in self.spans["train"]]):
            log.warning(
                "the training text includes what looks like held-out text (%s); "
                "give such files as --valid and --test, and they are not trained on",
                first_few(held_out),
            )

    @property
    def text_bytes(self) -> int:
        return sum(span.text_bytes for spans in self.spans.values() for span in spans)

    @property
    def has_pipe(self) -> bool:
        return any(span.file.size is None for spans in self.spans.values() for span in spans)

    def named(self, split: str) -> str:
        return ", ".join(str(Folder(path)) for path in self.paths[split][:5])


def _named_as_held_out(files: list[Folder]) -> list[Folder]:
    """Return the files whose paths set them apart from the others as a held-out split.

    The word may be a mere part of a name only if another name says "train", as a title may have it by chance.
    """
    paths = [f"/{file.path.lower().lstrip('/')}" for file in files]
    shared = len(posixpath.commonprefix(paths).rpartition("/")[0])
    names = [re.sub(r"set|data", "", path[shared:]) for path in paths]  # An example is testset.txt.
    words = [set(re.findall(r"[^\W\d_]+", name)) for name in names]
    if not any(each & _TRAINING for each in words):
        words = [set(re.split(r"[/.]", name)) for name in names]
    found = [
        file for file, each in zip(files, words, strict=True) if each & _HELD_OUT and not each & _TRAINING
    ]
    return found if len(found) < len(files) else []
