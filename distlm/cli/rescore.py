import json
import math
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.arguments import Fast, InferUnknown, Json, ShareUnknown, input_file
from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.scoring.rescoring import Rescoring, Weights


@takes_settings(
    "MODEL [NBEST]", "A model, then n-best lists in Moses format or as TSV. Without NBEST, standard input."
)
def command(
    line: CommandLine,
    weight: Annotated[
        float | None, typer.Option(metavar="X", help="On the log10 probability; 1 by default.")
    ] = None,
    penalty: Annotated[
        float | None, typer.Option(metavar="X", help="Added for each word; 0 by default.")
    ] = None,
    best: Annotated[bool, typer.Option("--best", help="Print only the text of each list's best.")] = False,
    references: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Print word error rates against these, and not the lists."),
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Find the weight and the penalty with the fewest errors.")
    ] = False,
    as_json: Json = False,
    fast: Fast = False,
    share_unknown: ShareUnknown = True,
    infer_unknown: InferUnknown = False,
) -> None:
    """Rerank n-best lists with a model.

    Each hypothesis gets its score + weight x log10 probability + penalty x words.

    \b
    Example:
      distlm rescore runs/first dev.nbest --references dev.txt --tune
      distlm rescore runs/first test.nbest --weight 0.8 --penalty 1.5 --best
    """
    from distlm.config.schema import RescoreConfig

    config = line.settings(RescoreConfig).load()
    if len(line.paths) not in (1, 2):
        raise UserError("give a model and one file of n-best lists: distlm rescore MODEL NBEST")
    if (tune or as_json) and not references:
        raise UserError(f"--{'tune' if tune else 'json'} needs --references FILE")
    if best and references:
        raise UserError("--references prints error rates in place of the lists; drop it, or --best")
    if tune and (weight, penalty) != (None, None):
        raise UserError("--tune chooses --weight and --penalty; drop them, or --tune")
    if not all(math.isfinite(each or 0) for each in (weight, penalty)):
        raise UserError("--weight and --penalty must be finite numbers")

    from distlm.scoring.handle import Handle
    from distlm.scoring.nbest import read_lists, read_references
    from distlm.scoring.rescoring import Rescoring, Weights
    from distlm.store.folder import Folder

    model = Handle.to(Folder(line.paths[0]), fast, share_unknown, infer_unknown)
    lists = read_lists(input_file(line.paths[1] if line.paths[1:] else "-"), config)
    truths = read_references(input_file(references), list(lists.by_id), config) if references else []
    if references and not "".join(truths).strip():
        raise UserError(f"there is no word in {Folder(references)}")
    rescoring = Rescoring(lists, model.open())
    weights = Weights(1 if weight is None else weight, penalty or 0)
    if references:
        return _report(rescoring, truths, None if tune else weights, as_json)
    if best:
        return print(
            *(" ".join(rescoring.hypotheses[at].text.split()) for at in rescoring.winners(weights)), sep="\n"
        )
    totals, order = rescoring.totals(weights), rescoring.order(weights)
    lists.write(
        ((rescoring.hypotheses[at], rescoring.log10_probs[at], totals[at]) for at in order), sys.stdout
    )


def _report(rescoring: "Rescoring", references: list[str], weights: "Weights | None", as_json: bool) -> None:
    import numpy as np

    errors, words = rescoring.errors(references), sum(len(each.split()) for each in references)
    weights = weights or rescoring.tuned(errors)
    chosen = {
        "wer": errors[rescoring.winners(weights)],
        "wer_before": errors[rescoring.firsts],
        "wer_oracle": np.minimum.reduceat(errors, rescoring.firsts),
    }
    rates = {name: int(each.sum()) / words for name, each in chosen.items()}
    if as_json:
        return print(json.dumps(weights._asdict() | rates | {"words": words}))
    print(f"--weight {weights.weight:g} --penalty {weights.penalty:g}")
    print(
        f"word error rate {rates['wer']:.2%} on {words:,} words: it was {rates['wer_before']:.2%}, "
        f"and the best choice from each list gives {rates['wer_oracle']:.2%}"
    )
