"""Drive one call of `prepare`: plan the tasks, run the unfinished ones, and commit the result."""

import logging
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any, NamedTuple

from distlm.config.compose import without_credentials
from distlm.config.schema import PrepareConfig, ReadingConfig
from distlm.config.unused import Reasons
from distlm.data import shards, trees
from distlm.data.copies import report_copies
from distlm.data.dataset import SPLITS, WORKSPACE, Dataset, describe_dataset, fingerprint
from distlm.data.preparation import counting, scan, splitting
from distlm.data.preparation.parts import PIECES, Part, encode_shard, shard_ranges
from distlm.data.preparation.samples import Preview, Sample, as_read, previews, report_samples
from distlm.data.preparation.sources import OUTPUT, SHARD, Sources
from distlm.data.readers import TABLES
from distlm.data.readers.spans import TREES, USUAL_WRAP
from distlm.data.tokenizers import Tokenizer
from distlm.data.tokens import MARKS
from distlm.data.workspace import Runner, Workspace
from distlm.errors import UserError
from distlm.store.folder import MANIFEST, Folder

SMALL_BYTES = 128 * 2**20
"""One process prepares this much text in about the time that Ray takes to start."""

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    data: Dataset
    previews: list[Preview]
    """There are none if the data had been prepared already."""
    unused: Reasons


class Preparation:
    """Constructing a preparation checks the paths and the settings, and writes nothing."""

    def __init__(
        self, inputs: Sequence[str], held_out: Mapping[str, str], out: Folder, config: PrepareConfig
    ) -> None:
        self._config, self._out, self._out_existed = config, out, out.exists()
        self._earlier = Dataset(out) if out.exists(MANIFEST) else None
        is_ours = self._earlier or out.exists(WORKSPACE)
        if not is_ours and (taken := next(filter(OUTPUT.fullmatch, out.names()), None)):
            raise UserError(f"{out} already holds a {taken}, which prepare may replace; choose another --out")
        reading = ReadingConfig(**{key.name: getattr(config, key.name) for key in fields(ReadingConfig)})
        if config.contexts == "tree":
            reading, config = _for_trees(reading, config)
        self._reading, self.sources = reading, Sources(inputs, held_out, out, reading)
        self.is_small = self.sources.text_bytes < SMALL_BYTES
        self._given = counting.given_vocabulary(config)
        self._tokenizer = self._given.tokenizer if self._given else Tokenizer.configured(config.tokenizer)
        if (self._tokenizer.name == trees.TOKENIZER) != (config.contexts == "tree"):
            other = "neighbors" if config.contexts == "tree" else "tree"
            raise UserError(
                f"vocab.source was prepared with contexts={other}; set that, or drop vocab.source"
            )
        self._drawn = {
            name: share
            for name, share in {"valid": config.split.valid, "test": config.split.test}.items()
            if share and name not in self.sources.spans
        }
        drops_copies = not config.split.keep_copies and len(self._drawn | self.sources.spans) > 1
        tokenizer, chunk_bytes = self._tokenizer.description, scan.PIECE_BYTES * 3 // 2
        self._pieces = [
            scan.Piece(piece, reading, tokenizer, split, drops_copies, chunk_bytes)
            for split, spans in self.sources.spans.items()
            for piece in scan.in_pieces(spans, reading)
        ]
        words = self._given.description if self._given else None
        once = uuid.uuid4().hex if self.sources.has_pipe else None
        settings = [asdict(config.vocab), asdict(config.split), config.skip_bad]
        origin = [[piece.key for piece in self._pieces], settings, words, once]
        self._work = Workspace(out, WORKSPACE, fingerprint(origin))

    def finished(self) -> Prepared | None:
        """Return the data if exactly these inputs and settings have already produced it."""
        if self._earlier and self._earlier.manifests[0].get("origin") == self._work.origin:
            self._out.delete(WORKSPACE)
            return Prepared(self._earlier, [], self._unused([]))
        return None

    @contextmanager
    def tidied(self) -> Iterator[None]:
        """Clean up after a user's mistake, unless the finished pieces are worth keeping for a retry."""
        was_begun = self._out.exists(WORKSPACE)
        try:
            yield
        except UserError:
            if self._earlier or (self.is_small and not was_begun):
                self._out.delete(WORKSPACE if self._out_existed else "")
            raise

    def execute(self, run: Runner) -> Prepared:
        work, config = self._work, self._config
        # A pipe's name says nothing of its content.
        work.claim(keep=[] if self.sources.has_pipe else [PIECES])
        work.own.put_all(self._tokenizer.files())
        found = scan.scan_pieces(work, run, self._pieces, config.skip_bad)
        parts, copies = splitting.split_chunks(work, run, found.chunks, self._drawn)
        self._check_splits(found, parts, copies)

        chosen = counting.count_vocabulary(work, run, parts, config.vocab, self._tokenizer, self._given)
        if self._tokenizer.name == trees.TOKENIZER and trees.CLOSE not in chosen.ids:
            cure = "add it to vocab.source, or lower vocab.min_count"
            raise UserError(f"the vocabulary lacks the trees' closing token {trees.CLOSE}; {cure}")
        vocabulary = replace(chosen, reading=asdict(as_read(self._reading, found.samples))).stored()
        if self._earlier and self._earlier.vocab_fingerprint != vocabulary.description["vocab_fingerprint"]:
            raise self._holds_other_data()
        work.own.put_all(vocabulary.files)

        notes = {
            "vocab": without_credentials(asdict(config.vocab)),
            "split": asdict(config.split),
            "skipped": sum(bad.records for _, bad in found.skipped),
            "copies": copies,
        }
        if not self.is_small:
            notes["origin"] = work.origin
        manifest = describe_dataset(vocabulary, self._encode(run, parts), **notes)
        for name, split in manifest["splits"].items():
            own = [part for part in parts if part.split == name]
            split["bytes"] = sum(part.text_bytes for part in own)
            split["unknown_bytes"] = sum(shard.pop("unknown_bytes") for shard in split["shards"])
            split["text_fingerprint"] = f"{sum(part.text_hash for part in own) % 2**64:016x}"
        self._commit(manifest, vocabulary.files)
        self._report(found, parts, copies)
        return Prepared(Dataset(self._out), previews(found.samples, chosen), self._unused(found.samples))

    def _report(self, found: scan.Findings, parts: list[Part], copies: int) -> None:
        """Tell the user what was met in the text."""
        self.sources.report()
        if found.skipped:
            log.warning("%s", scan.describe_skipped(found.skipped))
        if marked := found.marked_records:
            records = f"{marked:,} record{'s' * (marked > 1)}"
            log.info("dropped <s> and </s> from around %s; distlm adds its own", records)
        counts = {mark: sum(part.reserved[mark] for part in parts) for mark in MARKS}
        if listed := ", ".join(f"{count:,} {mark}" for mark, count in counts.items() if count):
            # Published corpora have their rare words as <unk>, so that alone is expected.
            level = logging.WARNING if counts["<s>"] or counts["</s>"] else logging.INFO
            log.log(level, "the text has reserved tokens, which count as the unknown word: %s", listed)
        report_samples(found.samples, may_change_tokenizer=not self._given)
        report_copies(copies)
        for name in self._drawn.keys() - {part.split for part in parts}:
            log.warning("no record fell in the %s split; raise split.%s, or give --%s", name, name, name)

    def _unused(self, samples: list[Sample]) -> Reasons:
        unused = {f"split.{name}": "when files give that split" for name in self.sources.spans}
        if samples and not any(sample.format in TABLES for sample in samples):
            unused["text_field quoting"] = "on files without columns"
        return unused

    def _check_splits(self, found: scan.Findings, parts: list[Part], copies: int) -> None:
        filled = {part.split for part in parts}
        if "train" not in filled and copies:
            cure = "hold out other text with --valid and --test, or set split.keep_copies=true"
            raise UserError(f"every training record is a copy or a near copy of a held-out one; {cure}")
        if "train" not in filled and filled & self._drawn.keys():
            cure = f"add more lines, cut long ones with wrap={USUAL_WRAP}, or set split.valid=0 split.test=0"
            raise UserError(f"every record was held out; {cure}")
        for split in reversed(self.sources.spans):
            if split not in filled:
                what = "the corpus" if split == "train" else f"the {split} split"
                files = [span.file for span in self.sources.spans[split]]
                skipped = [(span, bad) for span, bad in found.skipped if span.file in files]
                why = f" ({scan.describe_skipped(skipped)})" if skipped else ""
                raise UserError(f"{what} is empty: no text in {self.sources.named(split)}{why}")

    def _encode(self, run: Runner, parts: list[Part]) -> dict[str, list[dict[str, Any]]]:
        """Write the shards, and return each split's entries in the manifest."""
        planned = []
        for split in SPLITS:
            own = [part for part in parts if part.split == split]
            for index, ranges in enumerate(shard_ranges(own, shards.BLOCK_TOKENS * shards.SHARD_BLOCKS)):
                planned.append((shards.shard_name(split, index), ranges))
        encode = partial(encode_shard, self._work, shards.BLOCK_TOKENS, not self._earlier)
        entries = self._work.map(run, "encoding", encode, planned)
        return {split: [entry for entry in entries if entry["file"].startswith(split)] for split in SPLITS}

    def _commit(self, manifest: dict[str, Any], files: dict[str, bytes]) -> None:
        self._work.check()
        if not self._earlier:
            own = {shard["file"] for split in manifest["splits"].values() for shard in split["shards"]}
            # An earlier attempt with other input may have left more shards.
            for name in set(filter(SHARD.fullmatch, self._out.names())) - own:
                self._out.delete(name)
            self._out.put_all(files)
            self._out.put_json(MANIFEST, manifest)
        elif self._earlier.fingerprint != manifest["fingerprint"]:
            raise self._holds_other_data()
        self._out.delete(WORKSPACE)

    def _holds_other_data(self) -> UserError:
        return UserError(f"{self._out} already holds other prepared data; delete it, or choose another --out")


def _for_trees(reading: ReadingConfig, config: PrepareConfig) -> tuple[ReadingConfig, PrepareConfig]:
    """Read every file as parse trees. The tokenizer's name marks the data and its models as such."""
    if reading.format not in ("auto", "conllu") or config.tokenizer.path or reading.joins_lines:
        raise UserError(
            "contexts=tree reads the words of CoNLL-U as they are; drop format, record and tokenizer"
        )
    tokenizer = replace(config.tokenizer, name=trees.TOKENIZER)
    return replace(reading, format=TREES), replace(config, tokenizer=tokenizer)
