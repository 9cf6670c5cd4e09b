import logging
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.arguments import Fast, InferUnknown, ShareUnknown, piped
from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.config.schema import ScoreConfig
    from distlm.scoring.results import Columns
    from distlm.scoring.scorer import Scorer

log = logging.getLogger(__name__)


@takes_settings(
    "MODEL [INPUT]...", "A model, then anything that prepare reads. Without INPUT, standard input."
)
def command(
    line: CommandLine,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write each file there, with the scores as new columns.")
    ] = None,
    min_perplexity: Annotated[
        float | None, typer.Option(metavar="X", help="With --out, drop the records below it.")
    ] = None,
    max_perplexity: Annotated[
        float | None, typer.Option(metavar="X", help="With --out, drop the records above it.")
    ] = None,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Start the scores' names with it.")] = "",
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
    from distlm.config.schema import ScoreConfig
    from distlm.scoring.files import Bounds, Job
    from distlm.scoring.handle import Handle
    from distlm.scoring.results import Columns
    from distlm.store.folder import Folder

    config = line.settings(ScoreConfig).load()
    if not line.paths:
        raise UserError("give a model: distlm score MODEL [INPUT...]")
    place, inputs, bounds = Folder(line.paths[0]), line.paths[1:], Bounds(min_perplexity, max_perplexity)
    if not out and bounds != Bounds():
        raise UserError(
            "without --out every record gets a result; add --out DIR to keep a range of perplexity"
        )
    if not (min_perplexity or 0) <= (float("inf") if max_perplexity is None else max_perplexity):
        raise UserError("no perplexity is in that range; check --min-perplexity and --max-perplexity")
    if out and (not inputs or "-" in inputs):
        raise UserError("--out needs files, and not standard input: distlm score MODEL INPUT... --out DIR")
    model, columns = Handle.to(place, fast, share_unknown, infer_unknown), Columns(prefix, approximate=fast)
    scorer = model.open()
    if not out:
        return _print_scores(scorer, [piped(path) for path in inputs or ["-"]], config, columns)

    from distlm.commands.score import score_files

    folder = Folder.for_output(out)
    tallies = score_files(Job(model, config, columns, bounds, folder), inputs, config)
    for tally in tallies:
        if tally.skipped:
            log.warning("%s", tally.skipped)
    kept, records, tokens = (
        sum(getattr(each, key) for each in tallies) for key in ("kept", "records", "tokens")
    )
    files = f"{len(tallies):,} file{'s' * (len(tallies) > 1)}"
    print(f"{folder}: kept {kept:,} of {records:,} records ({tokens:,} tokens scored), in {files}")


def _print_scores(scorer: "Scorer", inputs: list[str], config: "ScoreConfig", columns: "Columns") -> None:
    from distlm.corpus.inputs import input_files
    from distlm.corpus.readers import describe_skipped, read_rows
    from distlm.corpus.readers.spans import Reading, Span

    for reading in [Reading(Span.of(file, config), config) for file in input_files(inputs)]:
        for rows in read_rows(reading):
            for scores in scorer.of_rows(rows.texts, config.split_lines):
                sys.stdout.write("".join(f"{{{members}}}\n" for members in columns.members(scores)))
                sys.stdout.flush()
        if reading.skipped:
            log.warning("%s", describe_skipped(reading.span, reading.skipped))
