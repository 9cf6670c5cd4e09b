"""The command that reranks n-best lists: `rescore`."""

import json
import math
import sys
from typing import Annotated

from typer import Option

from distlm.cli.arguments import Fast, InferUnknown, Json, ShareUnknown
from distlm.cli.settings import CommandLine, takes_settings
from distlm.config.schema import RescoreConfig
from distlm.errors import UserError


@takes_settings(
    "MODEL [NBEST]", "A model, then n-best lists in Moses format or as TSV. Without NBEST, standard input."
)
def rescore(
    line: CommandLine,
    weight: Annotated[
        float | None, Option(metavar="X", help="On the log10 probability; 1 by default.")
    ] = None,
    penalty: Annotated[float | None, Option(metavar="X", help="Added for each word; 0 by default.")] = None,
    best: Annotated[bool, Option("--best", help="Print only the text of each list's best.")] = False,
    references: Annotated[
        str | None, Option(metavar="FILE", help="Print word error rates against these, and not the lists.")
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Find the weight and the penalty with the fewest errors.")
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
    from distlm.commands.paths import find_model
    from distlm.commands.rescore import error_rates, rescore
    from distlm.scoring.rescoring import Weights

    model = find_model(line.paths[0], fast, share_unknown, infer_unknown)
    nbest = line.paths[1] if line.paths[1:] else "-"
    weights = Weights(1 if weight is None else weight, penalty or 0)
    if not references:
        ranking = rescore(model, nbest, config, weights)
        return print(*ranking.best(), sep="\n") if best else ranking.write(sys.stdout)
    rates = error_rates(model, nbest, references, config, None if tune else weights)
    if as_json:
        return print(json.dumps(rates))
    print(f"--weight {rates['weight']:g} --penalty {rates['penalty']:g}")
    print(
        f"word error rate {rates['wer']:.2%} on {rates['words']:,} words: it was {rates['wer_before']:.2%}, "
        f"and the best choice from each list gives {rates['wer_oracle']:.2%}"
    )
