"""The commands that show what a model has learnt about words: `generate` and `neighbors`."""

import json
import math
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from distlm.cli.arguments import Json, ModelPath, Vectors, require_choice, require_positive
from distlm.cli.settings import CommandLine, takes_settings
from distlm.config.schema import NeighborsConfig
from distlm.errors import UserError
from distlm.tables import as_cell, printable


def generate(
    model: ModelPath = None,
    prompt: Annotated[list[str] | None, Argument(metavar="[PROMPT]...", help="How the text starts.")] = None,
    count: Annotated[int, Option(metavar="N", help="Texts to write, a line each.")] = 1,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same texts.")] = 0,
    temperature: Annotated[
        float, Option(metavar="T", help="Below 1 is more cautious, and 0 takes the likeliest word.")
    ] = 1.0,
    top_k: Annotated[int | None, Option(metavar="K", help="Draw only from the K likeliest words.")] = None,
    max_words: Annotated[int, Option(metavar="N", help="Stop a text after this many new tokens.")] = 50,
    next_count: Annotated[
        int | None, Option("--next", metavar="N", help="List the N likeliest next words instead.")
    ] = None,
) -> None:
    """Write text with a model, or list the likeliest next words.

    \b
    Example:
      distlm generate runs/first "The jury" --count 3 --temperature 0.8
      distlm generate runs/first "The jury" --next 10
    """
    if not model:
        raise UserError("give a model: distlm generate MODEL [PROMPT]")
    for key, _, value in (each.partition("=") for each in prompt or ()):
        if value and key in ("count", "seed", "temperature", "top_k", "max_words"):
            raise UserError(f"generate has options, not settings; write --{key.replace('_', '-')} {value}")
    require_positive(count=count, top_k=top_k, max_words=max_words, next=next_count)
    if not 0 <= temperature < math.inf:
        raise UserError(f"--temperature {temperature:g} is not allowed: it must be finite, and at least 0")
    from distlm.commands.generate import generate, next_words

    start = " ".join(prompt or ())
    if next_count:
        for word, log10_prob in next_words(model, start, next_count).items():
            print(f"{10**log10_prob:.6f}\t{as_cell(printable(word))}")
    else:
        for text in generate(model, start, count, seed, temperature, top_k, max_words):
            print(printable(text), flush=True)


@takes_settings("MODEL [WORD]...", "A network, a run or a mixture; words; and settings for --corpus.")
def neighbors(
    line: CommandLine,
    count: Annotated[int, Option(metavar="N", help="Words to list for each.")] = 10,
    among: Annotated[int | None, Option(metavar="N", help="Look only at the N commonest words.")] = None,
    vectors: Vectors = "input",
    picture: Annotated[
        str | None,
        Option(
            "--map",
            metavar="FILE",
            help="Draw them as .png, .svg or .pdf. Without WORD, the commonest words.",
        ),
    ] = None,
    corpus: Annotated[
        str | None,
        Option(metavar="FILE", help="Text in which to find a new word's contexts, or a word's senses."),
    ] = None,
    senses: Annotated[
        int | None, Option(metavar="K", help="Sort a word's contexts in --corpus into K clusters.")
    ] = None,
    dimensions: Annotated[
        bool, Option("--dimensions", help="List each feature's highest words instead.")
    ] = False,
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
    require_positive(count=count, among=among, senses=senses)
    require_choice("vectors", vectors, ("input", "output"))
    if dimensions and (words or picture or corpus or senses):
        raise UserError("--dimensions lists every feature; drop WORD, --map, --corpus and --senses")
    if senses and (not corpus or picture or among or vectors != "input"):
        raise UserError("--senses takes WORD and --corpus FILE, and none of --map, --among and --vectors")
    from distlm.commands.neighbors import neighbors, top_words, word_senses
    from distlm.store.folder import redact

    found: dict[str, Any]
    if senses and corpus:
        found = word_senses(model, words, config, corpus, senses, count)
        lines = _sense_lines(found)
    elif dimensions:
        found = top_words(model, count, among, vectors)
        lines = (f"{dimension:>3}  {' '.join(highest)}" for dimension, highest in found.items())
    else:
        found = neighbors(model, words, config, count, among, vectors, corpus, picture)
        lines = _neighbor_lines(found)
    for each in [json.dumps(found)] if as_json else map(printable, lines):
        print(each)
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
