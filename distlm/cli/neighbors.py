import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distlm.cli.arguments import Json, Side, at_least_one, new_file, one_of, shown
from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.lexical.lexicon import Lexicon
    from distlm.lexical.vectors import WordVectors

_MAPPED_WORDS, _MOST_MAPPED = 300, 3000


@takes_settings("MODEL [WORD]...", "A network, a run or a mixture; words; and settings for --corpus.")
def command(
    line: CommandLine,
    count: Annotated[int, typer.Option(metavar="N", help="Words to list for each.")] = 10,
    among: Annotated[
        int | None, typer.Option(metavar="N", help="Look only at the N commonest words.")
    ] = None,
    vectors: Side = "input",
    picture: Annotated[
        str | None,
        typer.Option(
            "--map",
            metavar="FILE",
            help="Draw them as .png, .svg or .pdf. Without WORD, the commonest words.",
        ),
    ] = None,
    corpus: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Text in which to find a new word's contexts, or a word's senses."),
    ] = None,
    senses: Annotated[
        int | None, typer.Option(metavar="K", help="Sort a word's contexts in --corpus into K clusters.")
    ] = None,
    dimensions: Annotated[
        bool, typer.Option("--dimensions", help="List each feature's highest words instead.")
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
    from distlm.config.schema import NeighborsConfig

    if not (corpus or line.cfg):  # there is nothing to set, so a=b is a word
        line.paths, line.overrides = line.arguments or [], []
    config = line.settings(NeighborsConfig).load()
    model, *words = line.paths or [""]
    if not model or not (words or picture or dimensions):
        raise UserError("give a model, and words or a picture: distlm neighbors MODEL WORD... [--map FILE]")
    at_least_one(count=count, among=among, senses=senses)
    one_of("vectors", vectors, ("input", "output"))
    if dimensions and (words or picture or corpus or senses):
        raise UserError("--dimensions lists every feature; drop WORD, --map, --corpus and --senses")
    if senses and (not corpus or picture or among or vectors != "input"):
        raise UserError("--senses takes WORD and --corpus FILE, and none of --map, --among and --vectors")
    if picture and _kind(picture) not in ("png", "svg", "pdf"):
        raise UserError("give --map a file whose name ends in .png, .svg or .pdf")

    from distlm.lexical.lexicon import Lexicon
    from distlm.scoring.loading import open_network
    from distlm.store.folder import Folder

    file = new_file(picture, "--map", replace=True) if picture else None
    lexicon = Lexicon(open_network(Folder(model)), vectors, words, corpus, config)
    space, found = lexicon.space, dict[str, Any]()
    if senses:
        found = _senses(lexicon, senses, count)
        lines = _senses_as_lines(found)
    elif dimensions:
        found = {
            str(at): _named(space, space.highest(at, count, among)) for at in range(space.values.shape[1])
        }
        lines = (f"{at:>3}  {' '.join(its)}" for at, its in found.items())
    else:
        space, ids = lexicon.with_words()
        near = {index: space.nearest(index, count, among) for index in ids}
        if file:
            groups = [[index, *(other for other, _ in its)] for index, its in near.items()]
            file.put("", _map(space, groups, among, _kind(str(picture))))
        found = {space.word(index): _named(space, its) for index, its in near.items()}
        lines = (
            each
            for word, its in found.items()
            for each in [word, *(f"  {cosine:6.3f}  {other}" for other, cosine in its.items())]
        )
    for each in [json.dumps(found)] if as_json else map(shown, lines):
        print(each)
    if file and not as_json:
        print(f"The map is in {file}")


def _kind(picture: str) -> str:
    return picture.partition("?")[0].rpartition(".")[2].lower()


def _named(space: "WordVectors", ranked: list[tuple[int, float]]) -> dict[str, float]:
    return {space.word(index): value for index, value in ranked}


def _senses(lexicon: "Lexicon", senses: int, count: int) -> dict[str, Any]:
    return {
        word: [sense._asdict() | {"examples": list(map(str, sense.examples))} for sense in its]
        for word, its in lexicon.senses(senses, count).items()
    }


def _senses_as_lines(found: dict[str, Any]) -> Iterator[str]:
    for word, senses in found.items():
        for number, sense in enumerate(senses, 1):
            yield f"{word} {number} ({sense['share']:.0%}): {' '.join(sense['substitutes'])}"
            yield from (f"    {line}" for line in sense["examples"])


def _map(space: "WordVectors", groups: list[list[int]], among: int | None, kind: str) -> bytes:
    from distlm.lexical.word_map import draw_map

    ids = [index for group in groups for index in group] or space.commonest(among or _MAPPED_WORDS).tolist()
    places = {index: at for at, index in enumerate(dict.fromkeys(ids))}
    if not 3 <= len(places) <= _MOST_MAPPED:
        raise UserError(
            f"a map takes 3 to {_MOST_MAPPED:,} words, not {len(places):,}; change --count or --among"
        )
    labels = [shown(space.word(index)) for index in places]
    by_place = [[places[each] for each in group] for group in groups]
    return draw_map(labels, space.directions[list(places)], by_place, kind)
