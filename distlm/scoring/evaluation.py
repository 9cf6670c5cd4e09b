"""Measure perplexity and bits per byte, counting every token once, end marks included.

A run is measured on its own data unless it is given other text. Its folder keeps what `eval` and `report`
have measured of its weights, in a file for each text.
"""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.data.examples import CHUNK_EXAMPLES, Examples, Passage, Reach, chunks_of_records
from distlm.data.readers import read_records
from distlm.data.readers.spans import JOINED, Reading
from distlm.data.tokens import record_bytes, with_end_marks
from distlm.data.vocabulary import END, UNKNOWN, Vocabulary
from distlm.errors import DistlmError, UserError
from distlm.progress import Meter
from distlm.scoring.models import LanguageModel, Normalising
from distlm.scoring.unknown_words import bits_per_byte, why_mostly_unknown
from distlm.store.folder import Folder
from distlm.store.run_folder import EVALUATIONS, KIND

_LONGEST_NAME = 55  # Even at four bytes a letter, this makes a valid name for a file.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    perplexity: float
    perplexity_alone: float
    """Here no context crosses records, as in `distlm score`."""
    perplexity_excluding_oov: float
    """This leaves out the predictions of the unknown word, which still appears in contexts."""
    tokens: int
    oov: int
    cross_records: bool
    log_normalizer_mean: float | None = None
    """Only a network has this, in nats. Fast scoring takes every log normaliser to be 0."""
    log_normalizer_std: float | None = None
    bits_per_byte: float | None = None
    """This is of each record alone. Prepared data may lack the sizes that it needs."""


def evaluate(model: LanguageModel, chunks: Iterable[Examples], crosses: bool = False) -> Evaluation | None:
    """Evaluate the model on the examples, or return None if there are none.

    Examples whose contexts cross records are scored a second time, with each record alone.
    """
    total = alone = of_known = 0.0
    moments = np.zeros(2)
    tokens = oov = 0
    for examples in chunks:
        if isinstance(model, Normalising):
            log_probs, normalisers = model.terms(examples)
            moments += normalisers.sum(), np.square(normalisers).sum()
        else:
            log_probs = model.log_probs(examples)
        known = examples.targets != UNKNOWN
        total += log_probs.sum()
        alone += (model.log_probs(_alone(examples, len(model.vocabulary))) if crosses else log_probs).sum()
        of_known += log_probs[known].sum()
        tokens += examples.size
        oov += int((~known).sum())
    if not tokens:
        return None
    mean, square = (moments / tokens).tolist()
    spread = (mean, math.sqrt(max(square - mean**2, 0))) if isinstance(model, Normalising) else ()
    perplexities = _perplexity(total, tokens), _perplexity(alone, tokens), _perplexity(of_known, tokens - oov)
    return Evaluation(*perplexities, tokens, oov, crosses, *spread)


def evaluate_split(
    model: LanguageModel, reach: Reach, data: Dataset, split: str, most: int | None = None
) -> Evaluation:
    """Evaluate the model on a split, or on an even sample of `most` of its tokens, and show progress."""
    examples = data.split(split, reach)
    if most is None or examples.tokens <= most:
        chunks = metered(examples, examples.tokens)
    else:
        chunks = metered(examples.sample(most).in_chunks(), most)
    if (result := evaluate(model, chunks, reach.crosses)) is None:
        raise UserError(f"the {split} split of {data} is empty; choose another with --split")
    parts = [manifest["splits"][split] for manifest in data.manifests]
    if not all("bytes" in part for part in parts):
        return result
    keys = "tokens", "oov", "bytes", "unknown_bytes"
    return _with_bits(result, model.vocabulary, {key: sum(part[key] for part in parts) for key in keys})


def evaluate_file(model: LanguageModel, reach: Reach, reading: Reading) -> Evaluation:
    """Evaluate the model on a file, using its own tokenizer and vocabulary, and show progress.

    The file may be a pipe, so it is read once. It is refused as soon as the part read is mostly unknown.
    """
    vocabulary, place, keep_blank = model.vocabulary, reading.span.file.place, reading.config.keep_blank
    sizes = Counter[str]()

    def chunks() -> Iterator[Examples]:
        before, counts = np.empty(0, np.int32), np.zeros(len(vocabulary), np.int64)
        for records in read_records(reading):
            ids, lengths, unknown_bytes = vocabulary.ids_and_lengths(records)
            counts += np.bincount(ids, minlength=len(vocabulary))
            _require_known(vocabulary, counts, str(place))
            ids = with_end_marks(ids, lengths, END, keep_blank)
            sizes.update(tokens=len(ids), oov=len(unknown_bytes), unknown_bytes=int(unknown_bytes.sum()))
            sizes.update(bytes=int(record_bytes(records)[(lengths > 0) | keep_blank].sum()))
            yield from chunks_of_records(ids, len(vocabulary), reach, before=before)
            before = np.concatenate([before, ids])[-reach.history :]

    result = evaluate(model, metered(chunks(), None), reach.crosses)
    if reading.span.format == JOINED:
        log.info("%s was read with record=%s", place, reading.config.record)
    for warning in reading.warnings():
        log.warning("%s", warning)
    if result is None:
        raise UserError(f"there is no text in {place}")
    return _with_bits(result, vocabulary, sizes)


def require_known_split(vocabulary: Vocabulary, data: Dataset, split: str) -> None:
    """Refuse a split if a sample of it is mostly unknown to the model that has this vocabulary."""
    if (examples := data.split(split, 2)).tokens:
        counts = np.bincount(examples.sample(CHUNK_EXAMPLES).targets, minlength=len(vocabulary))
        _require_known(vocabulary, counts, f"the {split} split of {data}")


def _require_known(vocabulary: Vocabulary, counts: np.ndarray, name: str) -> None:
    if cause := why_mostly_unknown(vocabulary, counts):
        raise UserError(f"{name} {cause}")


def _with_bits(result: Evaluation, vocabulary: Vocabulary, sizes: Mapping[str, int]) -> Evaluation:
    """Add the bits per byte of a whole text with these sizes. The result may be of a sample of its tokens."""
    log_prob = -math.log(result.perplexity_alone) * sizes["tokens"]
    bits = bits_per_byte(vocabulary, log_prob, sizes["oov"], sizes["unknown_bytes"], sizes["bytes"])
    return replace(result, bits_per_byte=bits)


def _alone(examples: Examples, start_mark: int) -> Examples:
    """Hide the earlier records from the contexts, and from a cache."""
    cut = examples.within_records(start_mark)
    if isinstance(examples, Passage):
        return Passage.of(cut, examples.tokens, examples.positions, False)
    return cut


def metered(chunks: Iterable[Examples], total: int | None) -> Iterator[Examples]:
    """Pass the chunks through, and show progress as they are scored."""
    done = 0
    with closing(Meter(total)) as meter:
        for examples in chunks:
            yield examples
            done += examples.size
            meter.show(done, f"scored {done:,} tokens" + (f" of {total:,}" if total else ""))


def _perplexity(log_prob: float, tokens: int) -> float:
    try:
        return math.exp(-log_prob / tokens)
    except OverflowError:
        return math.inf


def find_data(run: Folder, given: Dataset | None = None) -> Dataset | None:
    """Return data with the run's vocabulary and held-out text, if any can be reached, preferring `given`."""
    manifest = run.manifest(KIND)

    def fits(data: Dataset) -> bool:
        is_same = data.fingerprint == manifest["data_fingerprint"]
        return is_same or data.held_out_fingerprint == manifest.get("held_out_fingerprint")

    if given and fits(given):
        return given
    typed = TrainConfig(data=manifest["settings"].get("data")).data_paths
    for paths in filter(None, (manifest["data"], typed)):
        with suppress(UserError, OSError):
            if fits(data := Dataset.at(paths)):
                return data
    return None


def text_of(data: Dataset, split: str) -> str | None:
    """Identify a split's text whatever its tokens are, if the data has a fingerprint of it."""
    parts = [manifest["splits"][split].get("text_fingerprint") for manifest in data.manifests]
    return " ".join(parts) if all(parts) else None


def about_split(data: Dataset, split: str) -> dict[str, Any]:
    """Return what a kept result says of the split that it was measured on."""
    text = text_of(data, split)
    return {"held_out_fingerprint": data.held_out_fingerprint, "split": split, "text_fingerprint": text}


def record_evaluation(run: Folder, text: str, step: int, result: dict[str, Any]) -> bool:
    """Keep a result for the weights of a step. Return False if the folder is read-only."""
    name = re.sub(r"[\W_]+", "_", text).strip("_")[-_LONGEST_NAME:]
    with suppress(OSError, DistlmError):
        (run / EVALUATIONS).put_json(f"{name}.json", {"name": name, "step": step, **result}, durable=False)
        return True
    return False


def read_evaluations(run: Folder) -> list[dict[str, Any]]:
    """Return the results. Each has a `name` and a `step`, and the keys of `eval --json`."""
    folder, found = run / EVALUATIONS, []
    for name in folder.names() if folder.is_folder() else ():
        with suppress(FileNotFoundError, ValueError):  # It may be a draft, or torn by a power cut.
            if name.endswith(".json"):
                found.append(json.loads(folder.get(name)))
    return found
