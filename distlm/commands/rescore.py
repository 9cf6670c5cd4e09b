"""`distlm rescore` reranks n-best lists, or measures the word error rate of doing so."""

import logging
from typing import Any, NamedTuple, TextIO

import pyarrow as pa

from distlm.commands.paths import input_file, new_file
from distlm.config.schema import RescoreConfig
from distlm.data.dataset import fingerprint
from distlm.errors import UserError
from distlm.scoring.folding import Folding, folded, warn_of_model_mismatch, warn_of_reference_mismatch
from distlm.scoring.handle import Handle
from distlm.scoring.scorer import Marks, Scorer, join_scores
from distlm.store.folder import Folder
from distlm.tools.rescoring.nbest import Lists, read_lists, words_of
from distlm.tools.rescoring.ranking import Rescoring, Weights
from distlm.tools.rescoring.references import read_references
from distlm.tools.rescoring.saved_weights import SavedWeights, holds_weights, probe_of
from distlm.tools.rescoring.tuning import tune
from distlm.tools.rescoring.word_errors import WordErrors, are_mismatched

_TOKENS_TOGETHER = 2**20

log = logging.getLogger(__name__)


class Request(NamedTuple):
    model: Handle
    nbest: str
    config: RescoreConfig
    folding: Folding
    weights: Weights
    weights_file: str | None = None
    """If there is a file, its weights are used instead."""

    @property
    def options(self) -> list[str]:
        """Return the options in use that change the model's scores, and so the best weights."""
        options = {
            "--fast": self.model.fast,
            "--no-share-unknown": not self.model.share_unknown,
            "--infer-unknown": self.model.infer_unknown,
            "--fold-case": self.folding.case,
            "--fold-punctuation": self.folding.punctuation,
        }
        return [name for name, is_used in options.items() if is_used]


class Reranking(NamedTuple):
    lists: Lists
    scored: Rescoring
    weights: Weights

    def best(self) -> list[str]:
        """Return the text of each list's best hypothesis."""
        return [
            " ".join(words_of(self.scored.hypotheses[at].text)) for at in self.scored.winners(self.weights)
        ]

    def write(self, out: TextIO) -> None:
        """Write the lists in their new order: in Moses format, as TSV or as JSON Lines."""
        scored, totals, order = self.scored, self.scored.totals(self.weights), self.scored.order(self.weights)
        self.lists.write(((scored.hypotheses[at], scored.log10_probs[at], totals[at]) for at in order), out)


def rescore(request: Request) -> Reranking:
    saved, lists = _read(request)
    scored, _ = _score(request, request.model.open(), lists, saved)
    return Reranking(lists, scored, (saved or request).weights)


def error_rates(
    request: Request, references: str, tunes: bool = False, save_to: str | None = None
) -> dict[str, Any]:
    """Return what `rescore --json` prints. With `tunes`, it finds the weights that make the fewest errors."""
    out = None if save_to is None else new_file(save_to, "--save-weights", holds_weights(Folder(save_to)))
    saved, lists = _read(request)
    if lists.has_lost_choices:
        raise UserError(
            f"{Folder(request.nbest)} has been rescored, and scores that tie hide the decoder's choices; "
            "give the original lists"
        )
    texts = read_references(input_file(references), lists)
    if not (words := sum(len(words_of(text)) for text in texts)):
        raise UserError(f"there is no word in {Folder(references)}")
    if are_mismatched(lists, texts):
        raise UserError(
            f"many references in {Folder(references)} fit their lists no better than they fit other lists; "
            "check that they are for these lists, and start each with its list's id and a tab"
        )
    scorer = request.model.open()
    scored, oov_rate = _score(request, scorer, lists, saved)
    log.info("the reference for %r is read as %r", next(iter(lists.by_id))[:80], texts[0][:80])
    warn_of_reference_mismatch([scored.hypotheses[at].text for at in scored.firsts], texts)
    if saved and saved.references == fingerprint(sorted(texts)):
        log.warning("the weights were tuned on these references, so this rate flatters them; use other lists")
    errors = WordErrors(scored, texts)
    weights, held_out = tune(scored, errors.counts) if tunes else ((saved or request).weights, None)
    choices = {"wer": scored.winners(weights), "wer_before": scored.firsts, "wer_oracle": errors.oracle}
    if held_out is not None:
        choices["wer_cross_validated"] = held_out
    judged = held_out if tunes else choices["wer"]
    rates = {
        **weights._asdict(),
        **{name: errors.rate(choice) for name, choice in choices.items()},
        "words": words,
        "lists": len(texts),
        "oov_rate": oov_rate,
        "errors": {name: errors.by_kind(choice) for name, choice in choices.items()},
        "change": None if judged is None else errors.change(judged, tunes),
    }
    if out:
        model, tuned_on = str(Folder(request.model.location)), fingerprint(sorted(texts))
        SavedWeights(weights, model, probe_of(scorer), request.options, tuned_on).write(out, rates)
    return rates


def _read(request: Request) -> tuple[SavedWeights | None, Lists]:
    saved = (
        None if request.weights_file is None else SavedWeights.read(input_file(request.weights_file).place)
    )
    return saved, read_lists(input_file(request.nbest), request.config)


def _score(
    request: Request, scorer: Scorer, lists: Lists, saved: SavedWeights | None
) -> tuple[Rescoring, float]:
    """Score the lists, and warn of what makes the scores unfit. Also return the share of unknown tokens."""
    if saved:
        saved.require_same(scorer, request.options)
    vocabulary = scorer.model.vocabulary
    texts = pa.array(
        folded([each.text for each in lists.hypotheses], vocabulary, request.folding), pa.large_string()
    )
    scores = join_scores(scorer.scores(texts, Marks(), _TOKENS_TOGETHER))
    tokens = int(scores.tokens.sum()) - len(texts)  # End marks are not counted.
    oov_rate = int(scores.oov.sum()) / max(tokens, 1)
    log.info(f"{oov_rate:.1%} of the lists' {tokens:,} tokens are unknown to the model")
    warn_of_model_mismatch(texts, vocabulary, request.folding)
    return Rescoring(lists, scores.log10_prob), oov_rate
