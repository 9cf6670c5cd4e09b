"""Decide which files go to which split."""

import re
from collections.abc import Mapping, Sequence

from distlm.config.schema import ReadingConfig
from distlm.corpus.dataset import SPLITS
from distlm.corpus.inputs import Finder
from distlm.corpus.readers.spans import Span
from distlm.errors import UserError
from distlm.store.folder import Folder

SHARD = re.compile(rf"({'|'.join(SPLITS)})-\d{{5,}}\.parquet")
OUTPUT = re.compile(rf"{SHARD.pattern}|vocabulary\.parquet|tokenizer\.json|manifest\.json")


class Sources:
    """This lists each split's files. Repeated files, and those that `prepare` wrote, are left out."""

    def __init__(
        self, inputs: Sequence[str], held_out: Mapping[str, str], out: Folder, config: ReadingConfig
    ) -> None:
        if not inputs:
            raise UserError("there is no input; give at least one file")
        self.paths = {**{name: [path] for name, path in held_out.items()}, "train": list(inputs)}
        finder, named = Finder(), {Folder(path).identity for path in inputs}
        outputs = filter(OUTPUT.fullmatch, out.names())
        taken: dict[str, str | None] = {(out / name).identity: None for name in outputs}
        self.spans: dict[str, list[Span]] = {split: [] for split in self.paths}
        for split, paths in self.paths.items():
            for file in (each for path in paths for each in finder.files(path)):
                if (identity := file.place.identity) not in taken:
                    taken[identity] = split
                    self.spans[split].append(Span.of(file, config))
                elif split == "train" and identity in named and taken[identity] in held_out:
                    cure = "leave it out of the inputs"
                    raise UserError(f"{file.place} is both training text and --{taken[identity]}; {cure}")
                elif split != "train" and taken[identity] in held_out:
                    self.spans[split].append(Span.of(file, config))
        self.left_out = finder.left_out

    @property
    def text_bytes(self) -> int:
        return sum(span.text_bytes for spans in self.spans.values() for span in spans)

    @property
    def has_pipe(self) -> bool:
        return any(span.file.size is None for spans in self.spans.values() for span in spans)

    def named(self, split: str) -> str:
        return ", ".join(str(Folder(path)) for path in self.paths[split][:5])
