"""`distlm rescore` reranks n-best lists, or measures the word error rate of doing so."""

from typing import NamedTuple, TextIO

import numpy as np

from distlm.commands.paths import input_file
from distlm.config.schema import RescoreConfig
from distlm.errors import UserError
from distlm.scoring.handle import Handle
from distlm.scoring.nbest import Lists, read_lists, read_references
from distlm.scoring.rescoring import Rescoring, Weights
from distlm.store.folder import Folder


class Reranking(NamedTuple):
    lists: Lists
    scored: Rescoring
    weights: Weights

    def best(self) -> list[str]:
        """Return the text of each list's best hypothesis."""
        return [" ".join(self.scored.hypotheses[at].text.split()) for at in self.scored.winners(self.weights)]

    def write(self, out: TextIO) -> None:
        """Write the lists in their new order, in the format in which they were read."""
        scored, totals, order = self.scored, self.scored.totals(self.weights), self.scored.order(self.weights)
        self.lists.write(((scored.hypotheses[at], scored.log10_probs[at], totals[at]) for at in order), out)


def rescore(model: Handle, nbest: str, config: RescoreConfig, weights: Weights) -> Reranking:
    lists = read_lists(input_file(nbest), config)
    return Reranking(lists, Rescoring(lists, model.open()), weights)


def error_rates(
    model: Handle, nbest: str, references: str, config: RescoreConfig, weights: Weights | None
) -> dict[str, float]:
    """Return what `rescore --json` prints. Without `weights`, it finds those that make the fewest errors."""
    lists = read_lists(input_file(nbest), config)
    texts = read_references(input_file(references), list(lists.by_id), config)
    if not (words := sum(len(text.split()) for text in texts)):
        raise UserError(f"there is no word in {Folder(references)}")
    scored = Rescoring(lists, model.open())
    errors = scored.errors(texts)
    weights = weights or scored.tuned(errors)
    return weights._asdict() | {
        "wer": int(errors[scored.winners(weights)].sum()) / words,
        "wer_before": int(errors[scored.firsts].sum()) / words,
        "wer_oracle": int(np.minimum.reduceat(errors, scored.firsts).sum()) / words,
        "words": words,
    }
