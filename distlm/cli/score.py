"""The command that scores or filters each record of a text: `score`."""

import math
from typing import Annotated

from typer import Option

from distlm.cli.arguments import Fast, InferUnknown, ShareUnknown
from distlm.cli.settings import CommandLine, takes_settings
from distlm.config.schema import ScoreConfig
from distlm.errors import UserError


@takes_settings(
    "MODEL [INPUT]...", "A model, then anything that prepare reads. Without INPUT, standard input."
)
def score(
    line: CommandLine,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Write each file there, with the scores as new columns.")
    ] = None,
    min_perplexity: Annotated[
        float | None, Option(metavar="X", help="With --out, drop the records below it.")
    ] = None,
    max_perplexity: Annotated[
        float | None, Option(metavar="X", help="With --out, drop the records above it.")
    ] = None,
    prefix: Annotated[str, Option(metavar="TEXT", help="Start the scores' names with it.")] = "",
    fast: Fast = False,
    share_unknown: ShareUnknown = True,
    infer_unknown: InferUnknown = False,
) -> None:
    """Score text: a line of JSON for each record.

    \b
    Example:
      echo "The jury said so ." | distlm score runs/first
      distlm score runs/first 'crawl/*.jsonl.gz' --out clean --max-perplexity 1000
    """
    from distlm.commands.paths import find_model
    from distlm.commands.score import score, score_files
    from distlm.scoring.files import Bounds

    config = line.settings(ScoreConfig).load()
    if not line.paths:
        raise UserError("give a model: distlm score MODEL [INPUT...]")
    inputs, bounds = line.paths[1:], Bounds(min_perplexity, max_perplexity)
    if not out and bounds != Bounds():
        raise UserError(
            "without --out every record gets a result; add --out DIR to keep a range of perplexity"
        )
    if not (min_perplexity or 0) <= (math.inf if max_perplexity is None else max_perplexity):
        raise UserError("no perplexity is in that range; check --min-perplexity and --max-perplexity")
    if out and (not inputs or "-" in inputs):
        raise UserError("--out needs files, and not standard input: distlm score MODEL INPUT... --out DIR")

    model = find_model(line.paths[0], fast, share_unknown, infer_unknown)
    if not out:
        for lines in score(model, inputs, config, prefix):
            print(lines, end="", flush=True)
        return
    folder, tallies = score_files(model, inputs, out, config, prefix, bounds)
    kept, records = sum(each.kept for each in tallies), sum(each.records for each in tallies)
    tokens, files = sum(each.tokens for each in tallies), f"{len(tallies):,} file{'s' * (len(tallies) > 1)}"
    print(f"{folder}: kept {kept:,} of {records:,} records ({tokens:,} tokens scored), in {files}")
