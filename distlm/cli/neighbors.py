import json
from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.arguments import Json, Side, at_least_one, new_file, one_of, shown
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.scoring.vectors import WordVectors

_MAPPED_WORDS, _MOST_MAPPED = 300, 3000


def command(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A network's folder, a run folder or a mixture.")
    ] = None,
    words: Annotated[list[str] | None, typer.Argument(metavar="[WORD]...")] = None,
    count: Annotated[int, typer.Option(metavar="N", help="Neighbours for each word.")] = 10,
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
    as_json: Json = False,
) -> None:
    """List the words nearest to others, or draw a map of them.

    \b
    Example:
      distlm neighbors runs/first monday three
      distlm neighbors runs/first --map words.png
    """
    if not model or not (words or picture):
        raise UserError("give a model, and words or a picture: distlm neighbors MODEL WORD... [--map FILE]")
    at_least_one(count=count, among=among)
    one_of("vectors", vectors, ("input", "output"))
    if picture and (kind := picture.partition("?")[0].rpartition(".")[2].lower()) not in (
        "png",
        "svg",
        "pdf",
    ):
        raise UserError("give --map a file whose name ends in .png, .svg or .pdf")

    from distlm.scoring.loading import open_network
    from distlm.scoring.vectors import WordVectors
    from distlm.storage import Folder

    file = new_file(picture, "--map", replace=True) if picture else None
    space = WordVectors.of(open_network(Folder(model)), vectors)
    found = {index: space.nearest(index, count, among) for index in map(space.id_of, words or ())}
    if file:
        groups = [[index, *(other for other, _ in near)] for index, near in found.items()]
        file.put("", _map(space, groups, among, kind))
    if as_json:
        named = {
            space.word(index): {space.word(at): cosine for at, cosine in near}
            for index, near in found.items()
        }
        return print(json.dumps(named))
    for index, near in found.items():
        print(shown(space.word(index)))
        for other, cosine in near:
            print(f"  {cosine:6.3f}  {shown(space.word(other))}")
    if file:
        print(f"The map is in {file}")


def _map(space: "WordVectors", groups: list[list[int]], among: int | None, kind: str) -> bytes:
    from distlm.experiments.word_map import draw_map

    ids = [index for group in groups for index in group] or space.commonest(among or _MAPPED_WORDS).tolist()
    places = {index: at for at, index in enumerate(dict.fromkeys(ids))}
    if not 3 <= len(places) <= _MOST_MAPPED:
        raise UserError(
            f"a map takes 3 to {_MOST_MAPPED:,} words, not {len(places):,}; change --count or --among"
        )
    labels, by_place = (
        [shown(space.word(index)) for index in places],
        [[places[each] for each in group] for group in groups],
    )
    return draw_map(labels, space.directions[list(places)], by_place, kind)
