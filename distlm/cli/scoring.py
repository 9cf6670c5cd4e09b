"""The commands that measure a model: `eval` and `complete`."""

import json
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated

from typer import Option

from distlm.cli.arguments import Fast, InferUnknown, Json, ShareUnknown
from distlm.cli.settings import CommandLine, takes_settings
from distlm.config.schema import CompleteConfig, EvalConfig, ReadingConfig
from distlm.errors import UserError
from distlm.tables import Column, as_cell, as_text, printable

if TYPE_CHECKING:
    from distlm.scoring.perplexity import Evaluation

_EVAL_COLUMNS = [
    Column("model", "model"),
    Column("text", "text"),
    Column("perplexity", "perplexity", ".2f"),
    Column("perplexity_excluding_oov", "without unknown", ".2f"),
    Column("tokens", "tokens", ",d"),
    Column("oov", "unknown", ",d"),
    Column("records", "records"),
]


@takes_settings(
    "MODEL... DATA|FILE...", "Model folders, run folders or ARPA files, then prepared data or text files."
)
def evaluate(
    line: CommandLine,
    split: Annotated[
        str | None, Option(metavar="NAME", help="The split of DATA: train, valid or test (the default).")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure the perplexity of each model on each text.

    \b
    Example:
      distlm eval runs/first data/corpus --split valid
      distlm eval runs/first models/kn5 article.txt test.txt
      distlm eval runs/huge data/corpus parallel.vocab=8 ray.address=auto
    """
    from distlm.store.folder import Folder

    reading = " ".join(each.name for each in fields(ReadingConfig))
    has_files = any(not Folder(path).is_folder() for path in line.paths[1:])
    config = line.settings(EvalConfig).load({} if has_files else {reading: "on prepared data"})
    if len(line.paths) < 2:
        raise UserError("give a model and what to measure it on: distlm eval MODEL... DATA|FILE...")
    from distlm.commands.evaluate import evaluate_models

    rows, is_alone = [], len(line.paths) == 2
    for model, text, result, is_self_normalised, crosses in evaluate_models(line.paths, split, config):
        values = {key: value for key, value in asdict(result).items() if value is not None}
        values |= {"cross_records": crosses}
        rows.append(values if is_alone else {"model": model, "text": text, **values})
        if as_json:
            print(json.dumps(rows[-1]), flush=True)
        elif is_alone:
            _print_evaluation(result, is_self_normalised, crosses)
    if not (as_json or is_alone):
        print(
            as_text(
                [row | {"records": "crossed" if row["cross_records"] else "alone"} for row in rows],
                _EVAL_COLUMNS,
            )
        )


def _print_evaluation(result: "Evaluation", is_self_normalised: bool, crosses: bool) -> None:
    print(f"perplexity {result.perplexity:.2f} on {result.tokens:,} tokens")
    print(f"perplexity {result.perplexity_excluding_oov:.2f} without the {result.oov:,} unknown words")
    print(
        "contexts cross records; cross_records=false scores each alone"
        if crosses
        else "each record is scored alone"
    )
    if is_self_normalised:
        mean, spread = result.log_normalizer_mean, result.log_normalizer_std
        print(f"log normaliser {mean:+.3f} nats, standard deviation {spread:.3f}; --fast takes it as 0")


@takes_settings("MODEL QUESTIONS", "A model, then a table with a sentence and its candidates in each row.")
def complete(
    line: CommandLine,
    answers: Annotated[
        str | None, Option(metavar="FILE", help="A table with the columns id and answer. Print the accuracy.")
    ] = None,
    as_json: Json = False,
    fast: Fast = False,
    share_unknown: ShareUnknown = True,
    infer_unknown: InferUnknown = False,
) -> None:
    """Choose the likeliest candidate for the gap in each sentence.

    The column `question` has ___ for the gap. Every other column but id and answer is a candidate.

    \b
    Example:
      distlm complete runs/first questions.csv --answers answers.csv
    """
    config = line.settings(CompleteConfig).load()
    if len(line.paths) != 2:
        raise UserError("give a model and a table of questions: distlm complete MODEL QUESTIONS")
    from distlm.commands.complete import complete
    from distlm.commands.paths import find_model

    choices, accuracy = complete(
        find_model(line.paths[0], fast, share_unknown, infer_unknown, config.encoding),
        line.paths[1],
        answers,
        config,
    )
    if as_json:
        return print(json.dumps({**(accuracy._asdict() if accuracy else {}), "choices": choices}))
    if accuracy:
        right, total = accuracy.correct, accuracy.questions
        rates = f"{accuracy.accuracy:.1%}, with a standard error of {accuracy.standard_error:.1%}"
        print(f"{right:,} of {total:,} are right: {rates}; chance is {accuracy.chance:.1%}")
        return print(
            f"{accuracy.tied:,} count as wrong because their best candidates tie\n" * (accuracy.tied > 0),
            end="",
        )
    for each in choices:
        print(*(as_cell(printable(each[key])) for key in ("id", "choice", "text")), sep="\t")
