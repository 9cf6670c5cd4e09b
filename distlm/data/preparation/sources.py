"""Decide which files go to which split."""

import itertools
import logging
import posixpath
import re
from collections.abc import Mapping, Sequence

from distlm.config.schema import ReadingConfig
from distlm.data.dataset import SPLITS
from distlm.data.inputs import Finder, first_few, split_glob
from distlm.data.readers.spans import Span
from distlm.errors import UserError
from distlm.store.folder import Folder

SHARD = re.compile(rf"({'|'.join(SPLITS)})-\d{{5,}}\.parquet")
OUTPUT = re.compile(rf"{SHARD.pattern}|vocabulary\.parquet|tokenizer\.json|manifest\.json")

_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "newsdev", "testa"), "valid"),
    **dict.fromkeys(("test", "testing", "tst", "devtest", "newstest", "testb"), "test"),
    **dict.fromkeys(("eval", "evaluation", "heldout", "holdout"), "either"),
}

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
        folders: dict[str, str] = {}
        for split, paths in self.paths.items():
            for argument, file in ((path, file) for path in paths for file in self._finder.files(path)):
                if (identity := file.place.identity) not in taken:
                    taken[identity], folders[identity] = split, split_glob(argument)[0]
                    self.spans[split].append(Span.of(file, config))
                elif split == "train" and identity in named and taken[identity] in held_out:
                    cure = "leave it out of the inputs"
                    raise UserError(f"{file.place} is both training text and --{taken[identity]}; {cure}")
                elif split != "train" and taken[identity] in held_out:
                    self.spans[split].append(Span.of(file, config))
        self._set_apart(held_out, folders)

    def _set_apart(self, given: Mapping[str, str], folders: dict[str, str]) -> None:
        """Move the inputs that are named as held out to their splits, or leave them out if one is given."""
        spans = self.spans.pop("train")
        places = [span.file.place for span in spans]
        splits = _splits_by_name(places, [Folder(folders[place.identity]) for place in places])
        self._notes = []
        for split in ("valid", "test", "train"):
            own = [span for span, named in zip(spans, splits, strict=True) if named == split]
            files = [span.file.place for span in own]
            if split == "train":
                self.spans[split] = own
            elif own and split in given:
                self._notes.append(
                    f"left out as named like held-out text, beside --{split}: {first_few(files)}"
                )
            elif own:
                self.spans[split], self.paths[split] = own, list(map(str, files))
                self._notes.append(f"held out by name, as the {split} split: {first_few(files)}")

    def report(self) -> None:
        """Say which files were held out or left out, and which may have been read by mistake."""
        self._finder.report([span.file for spans in self.spans.values() for span in spans])
        for note in self._notes:
            log.info("%s", note)

    @property
    def text_bytes(self) -> int:
        return sum(span.text_bytes for spans in self.spans.values() for span in spans)

    @property
    def has_pipe(self) -> bool:
        return any(span.file.size is None for spans in self.spans.values() for span in spans)

    def named(self, split: str) -> str:
        return ", ".join(str(Folder(path)) for path in self.paths[split][:5])


def _splits_by_name(files: list[Folder], arguments: list[Folder]) -> list[str]:
    """Return the split that each file's path names, given the file or folder by which the user named it."""
    paths = [f"/{file.path.lstrip('/')}" for file in files]
    shared = len(posixpath.commonprefix(paths).rpartition("/")[0])
    words = [frozenset(itertools.chain(*_names_in(path[shared:]))) for path in paths]
    marks = [{_SPLIT_OF[word] for word in own if word in _SPLIT_OF} for own in words]
    stems = [own.difference(_SPLIT_OF) for own in words]
    training = {stem for stem, own in zip(stems, marks, strict=True) if "train" in own}
    unmarked = {stem for stem, own in zip(stems, marks, strict=True) if not own}
    has_splits, splits = bool(training) and 10 * sum(map(bool, marks)) >= len(files), []
    for file, argument, path, stem, own in zip(files, arguments, paths, stems, marks, strict=True):
        # Unless a name says "train", a folder above the one that the user named, such as ~/dev, is no sign.
        folder = posixpath.dirname(file.path) if argument.path == file.path else argument.path
        names = _names_in(path[shared if training else max(shared, len(posixpath.dirname(folder))) :])
        found = [_SPLIT_OF[name[0]] for name in names if len(name) == 1 and name[0] in _SPLIT_OF]
        # A title may have the word by chance, so part of a name counts only beside a like name for training.
        if own and not found and "train" not in own:
            is_like = stem in unmarked or any(other <= stem for other in training)
            is_at_edge = any(word in _SPLIT_OF for name in names for word in name[:1] + name[-1:])
            found = sorted(own) if is_like or (has_splits and is_at_edge) else []
        splits.append("train" if "train" in found or not found else found[-1])
    if "train" not in splits:
        return ["train"] * len(files)
    either = "valid" if "test" in splits else "test"
    return [either if split == "either" else split for split in splits]


def _names_in(path: str) -> list[list[str]]:
    """Return the words of each name between the slashes and dots. The one word of testset2 is "test"."""
    path = re.sub(r"set|data|(?<=h[eo]ld)[-_ ](?=out)", "", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).lower())
    return [re.findall(r"[^\W\d_]+", name) for name in re.split(r"[/.]", path)]
