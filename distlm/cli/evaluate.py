"""The command that measures models on held-out text: `eval`."""

import json
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

from distlm.cli.arguments import CommandLine, Json, option, takes_settings
from distlm.config.schema import EvalConfig, ReadingConfig
from distlm.errors import UserError
from distlm.tables import Column, as_text

if TYPE_CHECKING:
    from distlm.tools.evaluation import Result

_EVAL_COLUMNS = [
    Column("model", "model"),
    Column("text", "text"),
    Column("bits_per_byte", "bits/byte", ".3f"),
    Column("perplexity", "perplexity", ".2f"),
    Column("perplexity_excluding_oov", "without unknown", ".2f"),
    Column("perplexity_alone", "records alone", ".2f"),
    Column("tokens", "tokens", ",d"),
    Column("oov", "unknown", ",d"),
    Column("folds", "ranked apart: ignores"),
]


@takes_settings(
    "MODEL... [DATA|FILE...]",
    "Model folders, run folders or ARPA files, then prepared data or text files. A run knows its own data.",
)
def evaluate(
    line: CommandLine,
    split: str | None = option("NAME", "The split of DATA: train, valid or test (the default)."),
    as_json: Json = False,
) -> None:
    """Measure the perplexity and the bits per byte of each model on each text.

    \b
    Example:
      distlm eval runs/first
      distlm eval runs/first data/corpus --split valid
      distlm eval runs/first models/kn5 article.txt test.txt
      distlm eval runs/huge data/corpus parallel.vocab=8 ray.address=auto
    """
    from distlm.store.folder import Folder

    reading = " ".join(field.name for field in fields(ReadingConfig))
    has_files = any(not Folder(path).is_folder() for path in line.paths[1:])
    config = line.settings(EvalConfig).load({} if has_files else {reading: "on prepared data"})
    if not line.paths:
        raise UserError("give a run, or models and texts: distlm eval MODEL... [DATA|FILE...]")
    from distlm.tools.evaluation import evaluate_models

    results = list(evaluate_models(line.paths, split, config))
    if as_json:
        for result in results:
            names = {"model": result.model, "text": result.text} if len(results) > 1 else {}
            values = {key: value for key, value in asdict(result.evaluation).items() if value is not None}
            print(json.dumps(names | values))
    elif len(results) > 1:
        _print_ranking(results)
    else:
        _print_result(results[0])


def _print_ranking(results: list["Result"]) -> None:
    """Print the models of each text together, best first with each record alone."""
    contents = [result.content for result in results]

    def rank(result: "Result") -> tuple[int, str, float]:
        found = result.evaluation
        return contents.index(result.content), result.folds, found.bits_per_byte or found.perplexity_alone

    rows = [result._asdict() | asdict(result.evaluation) for result in sorted(results, key=rank)]
    hidden = set() if any(row["cross_records"] for row in rows) else {"perplexity_alone"}
    if len({result.folds for result in results}) == 1:
        hidden.add("folds")
    print(as_text(rows, [column for column in _EVAL_COLUMNS if column.key not in hidden]))


def _print_result(result: "Result") -> None:
    found = result.evaluation
    convention = "contexts cross records" if found.cross_records else "each record is scored alone"
    print(f"perplexity {found.perplexity:.2f} on {found.tokens:,} tokens; {convention}")
    print(f"perplexity {found.perplexity_excluding_oov:.2f} without the {found.oov:,} unknown words")
    if found.cross_records:
        print(f"perplexity {found.perplexity_alone:.2f} with each record alone, as in distlm score")
    if found.bits_per_byte is not None:
        print(
            f"{found.bits_per_byte:.3f} bits per byte, with each record alone and unknown words spelled out"
        )
    if result.is_self_normalised:
        mean, spread = found.log_normalizer_mean, found.log_normalizer_std
        print(f"log normaliser {mean:+.3f} nats, standard deviation {spread:.3f}; --fast takes it as 0")
