"""This package ranks n-best lists again with a model, counts word errors, and tunes the weights."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from distlm.data.dataset import fingerprint
from distlm.data.words import UNSPACED
from distlm.errors import UserError
from distlm.scoring.handle import Handle
from distlm.scoring.scorer import Marks, join_scores
from distlm.store.folder import Entry, Folder
from distlm.tools.rescoring.folding import (
    Folding,
    folded,
    is_of_pieces,
    warn_of_model_mismatch,
    warn_of_reference_mismatch,
)
from distlm.tools.rescoring.nbest import Lists, words_of
from distlm.tools.rescoring.references import read_references
from distlm.tools.rescoring.weights import Rescoring, SavedWeights, Weights, probe_of, tune
from distlm.tools.rescoring.word_errors import WordErrors, are_mismatched

_TOKENS_TOGETHER = 2**20

log = logging.getLogger(__name__)


@dataclass
class Rescorer:
    model: Handle
    folding: Folding
    saved: SavedWeights | None
    """If saved weights are in use, the model and its options must be those that they were tuned with."""

    @property
    def options(self) -> list[str]:
        """Return the options in use that change the model's scores, and so the best weights."""
        options = {
            "--fast": self.model.is_approximate,
            "--no-share-unknown": not self.model.share_unknown,
            "--infer-unknown": self.model.infer_unknown,
            "--fold-case": self.folding.case,
            "--fold-punctuation": self.folding.punctuation,
        }
        return [name for name, is_used in options.items() if is_used]

    def score(self, lists: Lists) -> tuple[Rescoring, float]:
        """Score the lists, and warn of what makes that unfit. Also return the share of unknown tokens."""
        scorer = self.model.open()
        if self.saved:
            self.saved.require_same(scorer, self.options)
        vocabulary, hypotheses = scorer.model.vocabulary, [each.words for each in lists.hypotheses]
        if (written := [each.text for each in lists.hypotheses]) != hypotheses and is_of_pieces(vocabulary):
            hypotheses = written
        texts = pa.array(folded(hypotheses, vocabulary, self.folding), pa.large_string())
        scores = join_scores(scorer.scores(texts, Marks(), _TOKENS_TOGETHER))
        tokens = int(scores.tokens.sum()) - len(texts)  # End marks are not counted.
        oov_rate = int(scores.oov.sum()) / max(tokens, 1)
        log.info(f"{oov_rate:.1%} of the lists' {tokens:,} tokens are unknown to the model")
        warn_of_model_mismatch(texts, vocabulary, self.folding)
        return Rescoring(lists, scores.log10_prob), oov_rate

    def error_rates(
        self, lists: Lists, references: Entry, given: Weights | None, save_to: Folder | None
    ) -> dict[str, Any]:
        """Return what `rescore --json` prints. Without given weights, find those with the fewest errors."""
        texts = read_references(references, lists)
        if not any(map(words_of, texts)):
            raise UserError(f"there is no word in {references.place}")
        if are_mismatched(lists, texts):
            raise UserError(
                f"many references in {references.place} fit their lists no better than they fit other lists; "
                "check that they are for these lists, and start each with its list's id and a tab"
            )
        scored, oov_rate = self.score(lists)
        log.info("the reference for %r is read as %r", next(iter(lists.by_id))[:80], texts[0][:80])
        warn_of_reference_mismatch([scored.hypotheses[at].words for at in scored.firsts], texts)
        tuned_on = fingerprint(sorted(texts))
        if self.saved and self.saved.references == tuned_on:
            log.warning(
                "the weights were tuned on these references, so this rate flatters them; use other lists"
            )

        errors, is_tuned = WordErrors(scored, texts), given is None
        weights, held_out = tune(scored, errors.counts) if given is None else (given, None)
        choices = {"wer": scored.winners(weights), "wer_before": scored.firsts, "wer_oracle": errors.oracle}
        if held_out is not None:
            choices["wer_cross_validated"] = held_out
        characters = len(re.findall(f"[{UNSPACED}]", "".join(texts)))
        judged = held_out if is_tuned else choices["wer"]
        rates = {
            **weights._asdict(),
            **{name: errors.rate(choice) for name, choice in choices.items()},
            "unit": "character" if 2 * characters > errors.units else "word",
            "words": errors.units,
            "lists": len(texts),
            "oov_rate": oov_rate,
            "errors": {name: errors.by_kind(choice) for name, choice in choices.items()},
            "change": None if judged is None else errors.change(judged, is_tuned),
        }
        if save_to:
            model, probe = str(Folder(self.model.location)), probe_of(self.model.open())
            SavedWeights(weights, model, probe, self.options, tuned_on).write(save_to, rates)
        return rates
