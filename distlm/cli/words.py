"""The commands that ask a model for words: `complete`, `generate` and `neighbors`."""

import json
import math
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

from distlm.cli.arguments import (
    CommandLine,
    Fast,
    InferUnknown,
    Json,
    ModelPath,
    ShareUnknown,
    Vectors,
    find_model,
    flag,
    input_file,
    option,
    takes_settings,
)
from distlm.config.schema import CompleteConfig, NeighborsConfig
from distlm.errors import UserError
from distlm.tables import as_cell, printable


@takes_settings("MODEL QUESTIONS", "A model, then a table with a sentence and its candidates in each row.")
def complete(
    line: CommandLine,
    answers: str | None = option("FILE", "A table with the columns id and answer. Print the accuracy."),
    as_json: Json = False,
    fast: Fast = None,
    share_unknown: ShareUnknown = True,
    infer_unknown: InferUnknown = False,
) -> None:
    """Choose the likeliest candidate for the gap in each sentence.

    The column `question` has ___ for the gap. The candidates are a list, or a series of columns such as
    a, b, c or option1, option2. Name any others with candidates=[first,second].

    \b
    Example:
      distlm complete runs/first questions.csv --answers answers.csv
    """
    config = line.settings(CompleteConfig).load()
    if len(line.paths) != 2:
        raise UserError("give a model and a table of questions: distlm complete MODEL QUESTIONS")
    from distlm.tools.completion import choose, marked, read_key, read_questions

    model = find_model(line.paths[0], fast, share_unknown, infer_unknown)
    questions = read_questions(input_file(line.paths[1]), config)
    if answers:
        questions = read_key(input_file(answers), questions, config)
    choices = choose(questions, model.open())
    accuracy = marked(questions, choices)
    if as_json:
        print(json.dumps({**(accuracy._asdict() if accuracy else {}), "choices": choices}))
    elif accuracy:
        right, total = accuracy.correct, accuracy.questions
        rates = f"{accuracy.accuracy:.1%}, with a standard error of {accuracy.standard_error:.1%}"
        print(f"{right:,} of {total:,} are right: {rates}; chance is {accuracy.chance:.1%}")
        if accuracy.tied:
            print(f"{accuracy.tied:,} count as wrong because their best candidates tie")
    else:
        for choice in choices:
            print(*(as_cell(printable(choice[key])) for key in ("id", "choice", "text")), sep="\t")


def generate(
    model: ModelPath,
    prompt: Annotated[list[str] | None, Argument(metavar="[PROMPT]...", help="How the text starts.")] = None,
    count: int = option("N", "Texts to write, a line each.", 1, min=1),
    seed: int = option("N", "The same seed gives the same texts.", 0),
    temperature: float = option("T", "Below 1 is more cautious, and 0 takes the likeliest word.", 1.0),
    top_k: int | None = option("K", "Draw only from the K likeliest words.", min=1),
    max_words: int = option("N", "Stop a text after this many new tokens.", 50, min=1),
    next_count: int | None = option("N", "List the N likeliest next words instead.", names="--next", min=1),
) -> None:
    """Write text with a model, or list the likeliest next words.

    \b
    Example:
      distlm generate runs/first "The jury" --count 3 --temperature 0.8
      distlm generate runs/first "The jury" --next 10
    """
    for key, _, value in (word.partition("=") for word in prompt or ()):
        if value and key in ("count", "seed", "temperature", "top_k", "max_words"):
            raise UserError(f"generate has options, not settings; write --{key.replace('_', '-')} {value}")
    if not 0 <= temperature < math.inf:
        raise UserError(f"--temperature {temperature:g} is not allowed: it must be finite, and at least 0")
    from distlm.tools.generation import Prompt

    handle = find_model(model, fast=False, share_unknown=False, infer_unknown=False)
    start = Prompt(handle, " ".join(prompt or ()))
    if next_count:
        for word, log10_prob in start.next_words(next_count).items():
            print(f"{10**log10_prob:.6f}\t{as_cell(printable(word))}")
    else:
        for number in range(count):
            text = start.continued((seed, "generate", number), temperature, top_k, max_words)
            print(printable(text), flush=True)


@takes_settings("MODEL [WORD]...", "A network, a run or a mixture; words; and settings for --corpus.")
def neighbors(
    line: CommandLine,
    count: int = option("N", "Words to list for each.", 10, min=1),
    among: int | None = option("N", "Look only at the N commonest words.", min=1),
    vectors: Vectors = "input",
    picture: str | None = option(
        "FILE", "Draw them as .png, .svg or .pdf. Without WORD, the commonest words.", names="--map"
    ),
    corpus: str | None = option("FILE", "Text in which to find a new word's contexts, or a word's senses."),
    senses: int | None = option("K", "Sort a word's contexts in --corpus into K clusters.", min=1),
    dimensions: bool = flag("--dimensions", "List each feature's highest words instead."),
    as_json: Json = False,
) -> None:
    """List or draw the nearest words, or find a word's senses.

    \b
    Example:
      distlm neighbors runs/first monday three
      distlm neighbors runs/first --map words.png
      distlm neighbors runs/first right --senses 3 --corpus article.txt
    """
    if not (corpus or line.cfg):  # there is nothing to set, so a=b is a word
        line.paths, line.overrides = line.arguments or [], []
    config = line.settings(NeighborsConfig).load()
    model, *words = line.paths or [""]
    if not model or not (words or picture or dimensions):
        raise UserError("give a model, and words or a picture: distlm neighbors MODEL WORD... [--map FILE]")
    if dimensions and (words or picture or corpus or senses):
        raise UserError("--dimensions lists every feature; drop WORD, --map, --corpus and --senses")
    if senses and (not corpus or picture or among or vectors != "input"):
        raise UserError("--senses takes WORD and --corpus FILE, and none of --map, --among and --vectors")
    from distlm.store.folder import Folder, redact
    from distlm.tools.words.neighbors import Lexicon, WordMap

    word_map = WordMap(picture) if picture else None
    lexicon = Lexicon(Folder(model), vectors, corpus, config)
    found: dict[str, Any]
    if senses:
        found = lexicon.senses(words, senses, count)
        lines = _sense_lines(found)
    elif dimensions:
        found = lexicon.highest(count, among)
        lines = (f"{dimension:>3}  {' '.join(highest)}" for dimension, highest in found.items())
    else:
        found = lexicon.nearest(words, count, among, word_map)
        lines = _neighbor_lines(found)
    for text in [json.dumps(found)] if as_json else map(printable, lines):
        print(text)
    if picture and not as_json:
        print(f"The map is in {printable(redact(picture))}")


def _neighbor_lines(found: dict[str, dict[str, float]]) -> Iterator[str]:
    for word, nearest in found.items():
        yield word
        yield from (f"  {cosine:6.3f}  {other}" for other, cosine in nearest.items())


def _sense_lines(found: dict[str, Any]) -> Iterator[str]:
    for word, senses in found.items():
        for number, sense in enumerate(senses, 1):
            yield f"{word} {number} ({sense['share']:.0%}): {' '.join(sense['substitutes'])}"
            yield from (f"    {line}" for line in sense["examples"])
