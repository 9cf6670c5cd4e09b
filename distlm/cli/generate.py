import logging
import math
from typing import Annotated

import typer

from distlm.cli.arguments import ModelPlace, at_least_one, shown
from distlm.errors import UserError

log = logging.getLogger(__name__)


def command(
    model: ModelPlace = None,
    prompt: Annotated[
        list[str] | None, typer.Argument(metavar="[PROMPT]...", help="How the text starts.")
    ] = None,
    count: Annotated[int, typer.Option(metavar="N", help="Texts to write, a line each.")] = 1,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same texts.")] = 0,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="Below 1 is more cautious, and 0 takes the likeliest word.")
    ] = 1.0,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Draw only from the K likeliest words.")
    ] = None,
    max_words: Annotated[int, typer.Option(metavar="N", help="Stop a text after this many new tokens.")] = 50,
    next_words: Annotated[
        int | None, typer.Option("--next", metavar="N", help="List the N likeliest next words instead.")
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
    at_least_one(count=count, top_k=top_k, max_words=max_words, next=next_words)
    if not 0 <= temperature < math.inf:
        raise UserError(f"--temperature {temperature:g} is not allowed: it must be finite, and at least 0")

    from distlm.corpus.tokens import as_records
    from distlm.corpus.vocabulary import UNKNOWN
    from distlm.scoring.generation import Sampler
    from distlm.scoring.handle import Handle
    from distlm.scoring.interface import Model
    from distlm.store.folder import Folder

    handle, text = Handle.to(Folder(model), fast=False, share_unknown=False), " ".join(prompt or ())
    scorer, opened = handle.open(), Model(handle)
    vocabulary, tokens = scorer.model.vocabulary, opened.tokenize(text)
    ids = vocabulary.ids_and_lengths(as_records([text]))[0]
    if unknown := [token for token, index in zip(tokens, ids, strict=True) if index == UNKNOWN]:
        log.warning("the model does not know %s", ", ".join(map(repr, dict.fromkeys(unknown))))
    if next_words:
        for word, log10_prob in opened.next_words(text, top=next_words).items():
            print(f"{10**log10_prob:.6f}\t{shown(word)}")
        return
    sampler = Sampler(scorer, temperature, top_k, max_words)
    for number in range(count):
        words = [
            vocabulary.words[each].as_py() for each in sampler.continuation(ids, (seed, "generate", number))
        ]
        print(shown(" ".join(vocabulary.tokenizer.joined(tokens + words).split())), flush=True)
