import json
import math
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.arguments import (
    Cfg,
    ConfigDir,
    ConfigName,
    Fast,
    InferUnknown,
    Json,
    Resolve,
    ShareUnknown,
    input_file,
    load_or_show,
    split_arguments,
)
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.scoring.rescoring import Rescoring, Weights


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL [NBEST] [KEY=VALUE]...",
            help="A model, then n-best lists in Moses format or as TSV. Without NBEST, standard input.",
        ),
    ] = None,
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
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    resolve: Resolve = False,
) -> None:
    """Rank n-best lists by score + weight x log10 probability + penalty x words.

    \b
    Example:
      distlm rescore runs/first dev.nbest --references dev.txt --tune
      distlm rescore runs/first test.nbest --weight 0.8 --penalty 1.5 --best
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import ReadingConfig

    paths, overrides = split_arguments(arguments)
    config = load_or_show(Settings(ReadingConfig, overrides, config_dir, config_name), cfg, resolve)
    if len(paths) not in (1, 2):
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
    from distlm.storage import Folder

    model = Handle.to(Folder(paths[0]), fast, share_unknown, infer_unknown)
    lists = read_lists(input_file(paths[1] if paths[1:] else "-"), config)
    truths = read_references(input_file(references), list(lists.by_id), config) if references else []
    if references and not "".join(truths).strip():
        raise UserError(f"there is no word in {Folder(references)}")
    rescoring, weights = (
        Rescoring(lists, model.open()),
        Weights(1 if weight is None else weight, penalty or 0),
    )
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
