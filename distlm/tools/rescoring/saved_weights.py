"""Tuned weights are saved in a JSON file that also says what they were tuned with."""

import json
import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distlm.data.vocabulary import SPECIAL_WORDS
from distlm.errors import DamagedError, UserError
from distlm.scoring.scorer import Marks, Scorer, join_scores
from distlm.store.folder import Folder
from distlm.tools.rescoring.ranking import Weights

KIND, FORMAT = "rescoring weights", 1
_LARGEST_BYTES = 2**16
_PROBE_WORDS = 20


class SavedWeights(NamedTuple):
    weights: Weights
    model: str
    probe: tuple[str, float]
    """This is a text and its log10 probability. They identify the model, even if it is moved or exported."""
    options: list[str]
    """These are the command's options that change the model's scores."""
    references: str
    """This is a fingerprint of the references."""

    def write(self, file: Folder, results: dict[str, Any]) -> None:
        """Write the file. The results are for its human reader, and are never read back."""
        tuned_with = {key: value for key, value in self._asdict().items() if key != "weights"}
        content = {"kind": KIND, "format": FORMAT, **self.weights._asdict(), "tuned_with": tuned_with}
        file.put_json("", content | {"results": results})

    @classmethod
    def read(cls, file: Folder) -> "SavedWeights":
        match _content(file):
            case {"format": float(number)} if number > FORMAT:
                raise UserError(f"{file} has format {number:g}, from a newer distlm; upgrade distlm")
            case {
                "weight": float(weight),
                "penalty": float(penalty),
                "tuned_with": {
                    "model": str(model),
                    "probe": [str(text), float(log10_prob)],
                    "options": list(options),
                    "references": str(references),
                },
            } if math.isfinite(weight + penalty):
                probe, options = (text, log10_prob), list(map(str, options))
                return cls(Weights(weight, penalty), model, probe, options, references)
        raise DamagedError(
            f"{file} is damaged, or does not hold rescoring weights; make one with --tune --save-weights FILE"
        )

    def require_same(self, scorer: Scorer, options: list[str]) -> None:
        """Refuse a model or options other than those that the weights were tuned with."""
        if options != self.options:
            then, now = (" ".join(each) or "no options" for each in (self.options, options))
            raise UserError(
                f"the weights were tuned with {then}, but are used with {now}; match them, or tune again"
            )
        if not math.isclose(probe_of(scorer, self.probe[0])[1], self.probe[1], rel_tol=1e-4):
            raise UserError(
                f"the weights were tuned with another model, which was at {self.model}; tune again"
            )


def probe_of(scorer: Scorer, text: str | None = None) -> tuple[str, float]:
    """Score a text, which by default consists of the model's commonest words."""
    if text is None:
        vocabulary = scorer.model.vocabulary
        words = vocabulary.words.take(np.argsort(-vocabulary.counts, kind="stable")[:_PROBE_WORDS])
        text = " ".join(word for word in words.to_pylist() if word not in SPECIAL_WORDS)
    return text, float(join_scores(scorer.scores(pa.array([text], pa.large_string()), Marks())).log10_prob[0])


def holds_weights(file: Folder) -> bool:
    return file.is_file() and _content(file) is not None


def _content(file: Folder) -> dict[str, Any] | None:
    """Return the file's content if it says that it holds weights. Whole numbers in it are read as floats."""
    with file.stream() as stream, suppress(ValueError, RecursionError):
        content = json.loads(stream.read(_LARGEST_BYTES), parse_int=float)
        if isinstance(content, dict) and content.get("kind") == KIND:
            return content
    return None
