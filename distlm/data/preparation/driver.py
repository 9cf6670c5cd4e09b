"""Drive one call of `prepare`: plan the tasks, run the unfinished ones, and commit the result."""

import logging
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

import pyarrow as pa

from distlm.config.compose import without_credentials
from distlm.config.schema import PrepareConfig, ReadingConfig
from distlm.config.unused import Reasons
from distlm.data import shards, trees
from distlm.data.copies import report_copies
from distlm.data.dataset import SPLITS, WORKSPACE, Dataset, describe_dataset, fingerprint
from distlm.data.preparation import counting, scan, splitting
from distlm.data.preparation.encode import Encode, shard_ranges
from distlm.data.preparation.parts import Chunk, Part, partitions
from distlm.data.preparation.report import report
from distlm.data.preparation.samples import Preview, Sample, as_read, previews
from distlm.data.preparation.sources import OUTPUT, SHARD, Sources
from distlm.data.preparation.splitting import Passages
from distlm.data.readers import TABLES
from distlm.data.readers.spans import TREES, USUAL_WRAP
from distlm.data.tables import as_parquet
from distlm.data.tokenizers import Tokenizer
from distlm.data.vocabulary import Vocabulary
from distlm.data.workspace import Runner, Workspace, results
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
        reading = ReadingConfig(**{each.name: getattr(config, each.name) for each in fields(ReadingConfig)})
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
            for piece in scan.pieces(spans, reading)
        ]
        words = self._given.description if self._given else None
        once = uuid.uuid4().hex if self.sources.has_pipe else None
        settings = [asdict(config.vocab), asdict(config.split), config.skip_bad]
        origin = [[piece.key for piece in self._pieces], settings, words, once]
        self._work = Workspace(out, fingerprint(origin))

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
        if self.sources.has_pipe:  # A pipe's name says nothing of its content, so nothing is reused.
            self._work.pieces.delete("")
        self._work.claim()
        found = self._scan(run)
        found.parts, copies = self._divide(run, found.chunks)
        self._check_splits(found, copies)
        parts = found.parts
        chosen = self._merge(run, parts)
        if self._tokenizer.name == trees.TOKENIZER and trees.CLOSE not in chosen.ids:
            raise UserError(
                f"the vocabulary lacks the trees' closing token {trees.CLOSE}; "
                "add it to vocab.source, or lower vocab.min_count"
            )
        vocabulary = replace(chosen, reading=asdict(as_read(self._reading, found.samples))).stored()
        if self._earlier and self._earlier.vocab_fingerprint != vocabulary.description["vocab_fingerprint"]:
            raise self._holds_other_data()
        self._work.own.put_all(vocabulary.files)
        notes = {"vocab": without_credentials(asdict(self._config.vocab))}
        notes |= {"split": asdict(self._config.split), "skipped": found.skipped_records, "copies": copies}
        notes |= {} if self.is_small else {"origin": self._work.origin}
        manifest = describe_dataset(vocabulary, self._encode(run, parts), **notes)
        for name, split in manifest["splits"].items():
            own = [part for part in parts if part.split == name]
            split["bytes"] = sum(part.text_bytes for part in own)
            split["unknown_bytes"] = sum(shard.pop("unknown_bytes") for shard in split["shards"])
            split["text_fingerprint"] = f"{sum(part.text_hash for part in own) % 2**64:016x}"
        self._commit(manifest, vocabulary.files)

        self.sources.report()
        report(found, may_change_tokenizer=not self._given)
        report_copies(copies)
        for name in self._drawn.keys() - {part.split for part in parts}:
            log.warning("no record fell in the %s split; raise split.%s, or give --%s", name, name, name)
        return Prepared(Dataset(self._out), previews(found.samples, chosen), self._unused(found.samples))

    def _unused(self, samples: list[Sample]) -> Reasons:
        unused = {f"split.{name}": "when files give that split" for name in self.sources.spans}
        if samples and not any(sample.format in TABLES for sample in samples):
            unused["text_field quoting"] = "on files without columns"
        return unused

    def _scan(self, run: Runner) -> scan.Findings:
        self._work.own.put_all(self._tokenizer.files())
        tasks = [scan.Scan(self._work, piece) for piece in self._pieces]
        if not self._config.skip_bad:  # Rescan any piece in which an earlier attempt skipped records.
            stored = set(self._work.pieces.names())
            done = [task for task in tasks if task.result.name in stored]
            for task, result in zip(done, results(done), strict=True):
                if any(result["skipped"]):
                    task.result.delete("")
        self._work.run_stage(run, "reading", tasks)
        found = scan.Findings()
        for piece, result in zip(self._pieces, results(tasks), strict=True):
            found.add(piece, result)
        return found

    def _divide(self, run: Runner, chunks: list[Chunk]) -> tuple[list[Part], int]:
        """Return the splits' parts, and the number of copies that training leaves out."""
        records = sum(chunk.records for chunk in chunks if chunk.split == "train")
        drawn = Passages.drawn(records, self._drawn.get("valid", 0), self._drawn.get("test", 0))
        placed, start = [], 0
        for chunk in filter(lambda chunk: chunk.records, chunks):
            if chunk.split == "train":
                placed.append((chunk, drawn.within(start, start + chunk.records)))
                start += chunk.records
            else:
                placed.append((chunk, Passages.whole(chunk.records, SPLITS.index(chunk.split))))
        keys = sum(chunk.keys for chunk in chunks)
        ranges = partitions(keys, splitting.PARTITION_KEYS) if keys else []
        matches = [splitting.Match(self._work, placed, buckets) for buckets in ranges]
        self._work.run_stage(run, "matching", matches)
        copies = [task.result for task in matches]
        tasks = [splitting.Divide(self._work, number, *pair, copies) for number, pair in enumerate(placed)]
        self._work.run_stage(run, "splitting", tasks)
        found = results(tasks)
        parts = [Part(*stored) for result in found for stored in result["parts"]]
        return parts, sum(result["copies"] for result in found)

    def _check_splits(self, found: scan.Findings, copies: int) -> None:
        filled = {part.split for part in found.parts}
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

    def _merge(self, run: Runner, parts: list[Part]) -> Vocabulary:
        config = self._config.vocab
        if self._given:
            self._work.own.put(counting.GIVEN, as_parquet(pa.table({"word": self._given.words})))
        deciding = [part for part in parts if part.split == "train" or config.count_on == "all"]
        ranges = partitions(sum(part.words for part in deciding), counting.PARTITION_WORDS)
        tasks = [counting.Merge(self._work, deciding, buckets, config) for buckets in ranges]
        self._work.run_stage(run, "counting", tasks)
        members = [task.result for task in tasks]
        if self._given:
            return counting.recount_vocabulary(self._given, members, parts)
        return counting.choose_vocabulary(members, parts, config, self._tokenizer)

    def _encode(self, run: Runner, parts: list[Part]) -> dict[str, list[dict[str, Any]]]:
        block, size = shards.BLOCK_TOKENS, shards.BLOCK_TOKENS * shards.SHARD_BLOCKS
        tasks: dict[str, list[Encode]] = {split: [] for split in SPLITS}
        for split in SPLITS:
            split_parts = [part for part in parts if part.split == split]
            for index, ranges in enumerate(shard_ranges(split_parts, size)):
                name = shards.shard_name(split, index)
                tasks[split].append(Encode(self._work, name, ranges, block, not self._earlier))
        self._work.run_stage(run, "encoding", [task for group in tasks.values() for task in group])
        return {split: results(group) for split, group in tasks.items()}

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
    return replace(reading, format=TREES), replace(
        config, tokenizer=replace(config.tokenizer, name=trees.TOKENIZER)
    )
