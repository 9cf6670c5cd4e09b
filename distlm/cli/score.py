"""The command that scores or filters each record of a text: `score`."""

import json
import math
from fractions import Fraction

from distlm.cli.arguments import (
    CommandLine,
    Fast,
    InferUnknown,
    ShareUnknown,
    expand_stdin,
    find_model,
    flag,
    option,
    takes_settings,
)
from distlm.config.schema import ScoreConfig
from distlm.errors import UserError


@takes_settings(
    "MODEL [INPUT]...", "A model, then anything that prepare reads. Without INPUT, standard input."
)
def score(
    line: CommandLine,
    against: str | None = option("OTHER", "Rank by the model's loss for each byte, less this one's."),
    out: str | None = option("DIR", "Write each file there, with the scores as new columns."),
    min_perplexity: float | None = option("X", "With --out, drop the records below it."),
    max_perplexity: float | None = option("X", "With --out, drop the records above it."),
    min_difference: float | None = option("X", "The same, with --against."),
    max_difference: float | None = option("X", "The same, with --against."),
    keep: str | None = option("SHARE", "With --out, keep this share of the records, the lowest first."),
    buckets: str | None = option(
        "A,B,C", "With --out, cut into head, middle and tail, in these proportions."
    ),
    as_json: bool = flag("--json", "With --out, print the report as one JSON object."),
    prefix: str = option("TEXT", "Start the scores' names with it.", ""),
    fast: Fast = None,
    share_unknown: ShareUnknown = True,
    infer_unknown: InferUnknown = False,
) -> None:
    """Score text: a line of JSON for each record.

    \b
    Example:
      echo "The jury said so ." | distlm score runs/first
      distlm score runs/first 'crawl/*.jsonl.gz' --out clean --max-perplexity 1000
      distlm score runs/first crawl --out best --keep 0.3
      distlm score runs/first crawl --out thirds --buckets 1,1,1
      distlm score runs/wanted crawl --against runs/crawl --out best --keep 20%
    """
    from distlm.runtime.connection import address_of
    from distlm.store.folder import Folder
    from distlm.tools.evaluation import is_model
    from distlm.tools.filtering.report import details, headline
    from distlm.tools.filtering.selection import Bounds, Selection
    from distlm.tools.score import columns_for, score, score_files

    config = line.settings(ScoreConfig).load({} if out else {"workers ray.*": "without --out"})
    if not line.paths:
        raise UserError("give a model: distlm score MODEL [INPUT...]")
    inputs = line.paths[1:]
    limits = [Bounds(min_perplexity, max_perplexity), Bounds(min_difference, max_difference)]
    if against == "":
        raise UserError("--against is empty; name a model, or drop it")
    (bounds, others), ranked = (limits[::-1], "difference") if against else (limits, "perplexity")
    if others != Bounds():
        wrong, where = ("perplexity", "with") if against else ("difference", "without")
        cure = f"use --min-{ranked} and --max-{ranked}"
        raise UserError(f"--min-{wrong} and --max-{wrong} do not apply {where} --against; {cure}")
    shares = _shares(keep, buckets)
    if not out and (bounds != Bounds() or shares or as_json):
        raise UserError(
            "without --out every record gets a line of JSON; add --out DIR to filter or to report"
        )
    least = (-math.inf if against else 0) if bounds.least is None else bounds.least
    if not least <= (math.inf if bounds.most is None else bounds.most):
        raise UserError(f"no {ranked} is in that range; check --min-{ranked} and --max-{ranked}")
    if out and (not inputs or "-" in inputs):
        raise UserError("--out needs files, and not standard input: distlm score MODEL INPUT... --out DIR")

    device = "cpu" if out and address_of(config.ray) != "local" else config.device  # A driver needs no GPU.
    model = find_model(line.paths[0], fast, share_unknown, infer_unknown, device)
    other = find_model(against, fast, share_unknown, infer_unknown, device) if against else None
    if inputs and is_model(Folder(inputs[0])):
        raise UserError(
            f"{Folder(inputs[0])} is a model and not text; to compare two, put --against before it"
        )
    columns = columns_for(model, other, prefix)
    if not out:
        for lines in score(model, other, [expand_stdin(path) for path in inputs or ["-"]], config, columns):
            print(lines, end="", flush=True)
        return
    report = score_files(model, other, inputs, out, config, columns, Selection(bounds, shares))
    if as_json:
        print(json.dumps(report))
    else:
        print(f"{headline(report)}\n\n{details(report, ranked)}" if shares else headline(report))


def _shares(keep: str | None, buckets: str | None) -> tuple[Fraction, ...]:
    """Return the share of the records that comes before each cut."""
    if keep is not None and buckets is not None:
        raise UserError("--keep drops the records that --buckets would put in the tail; give one of them")
    if keep is not None:
        if not 0 < (share := _number(keep)) <= 1:
            raise UserError(f"--keep {keep} is not a share above 0 and up to 1; write it as 0.3, 30% or 1/3")
        return (share,)
    if buckets is None:
        return ()
    sizes = [_number(size) for size in buckets.split(",")]
    if len(sizes) != 3 or min(sizes) <= 0:
        raise UserError(
            f"--buckets {buckets} is not three sizes above 0; give the head's, the middle's and the tail's, "
            "as in 1,1,1 or 10,60,30"
        )
    return sizes[0] / sum(sizes), (sizes[0] + sizes[1]) / sum(sizes)


def _number(text: str) -> Fraction:
    """Read a decimal, a percentage or a fraction exactly. Anything else gives 0."""
    try:
        return Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        return Fraction(0)
