"""The command that reranks n-best lists: `rescore`."""

import json
import sys
from typing import Any

from distlm.cli.arguments import (
    CommandLine,
    Fast,
    InferUnknown,
    Json,
    ShareUnknown,
    find_model,
    flag,
    input_file,
    new_file,
    option,
    takes_settings,
)
from distlm.config.schema import VAST, RescoreConfig
from distlm.errors import UserError
from distlm.tables import Column, as_text


@takes_settings(
    "MODEL [NBEST]",
    "A model, then n-best lists in Moses format or as a table. Without NBEST, standard input.",
)
def rescore(
    line: CommandLine,
    weight: float | None = option("X", "On the log10 probability; --tune finds it."),
    penalty: float | None = option("X", "Added for each word; 0 by default."),
    best: bool = flag("--best", "Print only the text of each list's best."),
    references: str | None = option("FILE", "Print word error rates against these, and not the lists."),
    tune: bool = flag(
        "--tune", "Find the weight and the penalty with the fewest errors, and cross-validate."
    ),
    save_weights: str | None = option("FILE", "Write what --tune finds to this JSON file."),
    load_weights: str | None = option("FILE", "Use the weight and the penalty that --save-weights wrote."),
    fold_case: bool = flag("--fold-case", "Score each word in the case that the model saw most often."),
    fold_punctuation: bool = flag(
        "--fold-punctuation", "Score with punctuation split off, or dropped if the model lacks it."
    ),
    as_json: Json = False,
    fast: Fast = None,
    share_unknown: ShareUnknown = True,
    infer_unknown: InferUnknown = False,
) -> None:
    """Rerank n-best lists with a model.

    Each hypothesis gets its score + weight x log10 probability + penalty x words.
    Give --weight, --load-weights or --tune.

    A table's columns are named by id_field, text_field and score_field. References are matched by their ids
    (Kaldi's text, sclite's trn or a table), or by their order if they have none.

    \b
    Example:
      distlm rescore runs/first dev.nbest --references dev.txt --tune --save-weights weights.json
      distlm rescore runs/first test.nbest --load-weights weights.json --best
      distlm rescore runs/first beams.tsv text_field=1 score_field=2 list_size=8
    """
    config = line.settings(RescoreConfig).load({} if references else {"reference_*": "without --references"})
    if len(line.paths) not in (1, 2):
        raise UserError("give a model and one file of n-best lists: distlm rescore MODEL NBEST")
    if (tune or as_json) and not references:
        raise UserError(f"--{'tune' if tune else 'json'} needs --references FILE")
    if best and references:
        raise UserError("--references prints error rates in place of the lists; drop it, or --best")
    if tune and load_weights is not None:
        raise UserError("--tune finds new weights; drop it, or --load-weights")
    if (tune or load_weights is not None) and (weight, penalty) != (None, None):
        chooser = "--tune" if tune else "--load-weights"
        raise UserError(f"{chooser} chooses --weight and --penalty; drop them, or {chooser}")
    if save_weights is not None and not tune:
        raise UserError("--save-weights writes the weights that --tune finds; add --tune")
    if not all(abs(number or 0) <= VAST for number in (weight, penalty)):
        raise UserError(f"--weight and --penalty must be finite numbers, from {-VAST:g} to {VAST:g}")
    if weight is None and load_weights is None and not tune:
        raise UserError(
            "the model needs a weight that suits the decoder's scores; find one with --references FILE "
            "--tune --save-weights FILE, and then give --load-weights FILE or --weight X"
        )
    from distlm.store.folder import Folder
    from distlm.tools.rescoring import Rescorer
    from distlm.tools.rescoring.folding import Folding
    from distlm.tools.rescoring.nbest import read_lists
    from distlm.tools.rescoring.weights import SavedWeights, Weights, holds_weights

    model, save_to = find_model(line.paths[0], fast, share_unknown, infer_unknown), None
    if save_weights is not None and not holds_weights(save_to := Folder(save_weights)):
        save_to = new_file(save_weights, "--save-weights")  # Only earlier weights may be replaced.
    saved = None if load_weights is None else SavedWeights.read(input_file(load_weights).place)
    weights = saved.weights if saved else Weights(weight or 0.0, penalty or 0.0)
    nbest = input_file(line.paths[1] if line.paths[1:] else "-")
    lists, rescorer = read_lists(nbest, config), Rescorer(model, Folding(fold_case, fold_punctuation), saved)
    if not references:
        scored, _ = rescorer.score(lists)
        return print(*scored.best(weights), sep="\n") if best else scored.write(weights, sys.stdout)
    if lists.has_lost_choices:
        raise UserError(
            f"{nbest.place} has been rescored, and scores that tie hide the decoder's choices; "
            "give the original lists"
        )
    rates = rescorer.error_rates(lists, input_file(references), None if tune else weights, save_to)
    print(json.dumps(rates) if as_json else _report(rates, tune))


def _report(rates: dict[str, Any], is_tuned: bool) -> str:
    titles = {
        "wer_before": "the decoder's choice",
        "wer_cross_validated": "cross-validated",
        "wer": "fitted to these lists" if is_tuned else "rescored",
        "wer_oracle": "the best of each list",
    }
    rows = [
        {"choice": title, "wer": rates[key], **rates["errors"][key]}
        for key, title in titles.items()
        if key in rates
    ]
    columns = [Column("choice", ""), Column("wer", f"{rates['unit']} error rate", ".2%")]
    columns += [Column(kind, kind, ",d") for kind in ("substitutions", "insertions", "deletions")]
    lines = [f"--weight {rates['weight']:g} --penalty {rates['penalty']:g}", as_text(rows, columns)]
    if (change := rates["change"]) is None:
        return "\n".join([*lines, "one list cannot be cross-validated; tune on some hundreds"])
    lines.append(
        f"{'cross-validated ' * is_tuned}change {100 * change['wer']:+.2f} points "
        f"on {rates['words']:,} {rates['unit']}s; of {rates['lists']:,} lists, "
        f"{change['lists_better']:,} got better and {change['lists_worse']:,} worse"
    )
    if change["interval"] is None:
        return "\n".join([*lines, "too few lists changed to tell a gain from chance"])
    low, high = change["interval"]
    verdict = "rescoring helps" if high < 0 else "rescoring hurts" if low > 0 else "the change may be chance"
    return "\n".join([*lines, f"95% interval {100 * low:+.2f} to {100 * high:+.2f}: {verdict}"])
