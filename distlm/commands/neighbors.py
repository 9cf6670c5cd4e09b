"""`distlm neighbors` explores a network's word vectors. Each result is what `--json` prints."""

from collections.abc import Sequence
from typing import Any

from distlm.config.schema import NeighborsConfig
from distlm.errors import UserError
from distlm.scoring.loading import open_network, require_left_to_right
from distlm.store.folder import Folder
from distlm.store.ledger import not_replaced
from distlm.tables import printable
from distlm.tools.words.lexicon import Lexicon
from distlm.tools.words.vectors import WordVectors

_DEFAULT_MAP_WORDS, _MAX_MAP_WORDS = 300, 3000


def neighbors(
    model: str,
    words: Sequence[str],
    config: NeighborsConfig,
    count: int,
    among: int | None = None,
    vectors: str = "input",
    corpus: str | None = None,
    picture: str | None = None,
) -> dict[str, dict[str, float]]:
    """Return each word's nearest words with their cosines, and draw them in `picture` if it is given."""
    suffix = (picture or "").partition("?")[0].rpartition(".")[2].lower()
    if picture and suffix not in ("png", "svg", "pdf"):
        raise UserError("give --map a file whose name ends in .png, .svg or .pdf")
    file = _map_file(picture) if picture else None
    network = open_network(Folder(model))
    if corpus:
        require_left_to_right(network, Folder(model))
    space, ids = Lexicon(network, vectors, words, corpus, config).with_words()
    nearest = {index: space.nearest(index, count, among) for index in ids}
    if file:
        groups = [[index, *(other for other, _ in ranked)] for index, ranked in nearest.items()]
        file.put("", _draw(space, groups, among, suffix))
    return {space.word(index): _by_word(space, ranked) for index, ranked in nearest.items()}


def word_senses(
    model: str, words: Sequence[str], config: NeighborsConfig, corpus: str, clusters: int, count: int
) -> dict[str, list[dict[str, Any]]]:
    """Cluster each word's contexts in `corpus`, and describe each cluster by `count` substitute words."""
    require_left_to_right(network := open_network(Folder(model)), Folder(model))
    lexicon = Lexicon(network, "input", words, corpus, config)
    return {
        word: [sense._asdict() | {"examples": list(map(str, sense.examples))} for sense in senses]
        for word, senses in lexicon.senses(clusters, count).items()
    }


def top_words(model: str, count: int, among: int | None, vectors: str) -> dict[str, dict[str, float]]:
    """Return, for each dimension of the vectors, the words with the highest values."""
    space = WordVectors.of(open_network(Folder(model)), vectors)
    return {str(at): _by_word(space, space.highest(at, count, among)) for at in range(space.values.shape[1])}


def _by_word(space: WordVectors, ranked: list[tuple[int, float]]) -> dict[str, float]:
    return {space.word(index): value for index, value in ranked}


def _map_file(path: str) -> Folder:
    from distlm.store.pictures import is_sealed  # only a map needs matplotlib

    if not (file := Folder(path)).exists():
        return Folder.for_output(path, "--map")
    if not (file.is_file() and is_sealed(file.get(""))):
        raise not_replaced(file, "--map")
    return file


def _draw(space: WordVectors, groups: list[list[int]], among: int | None, suffix: str) -> bytes:
    from distlm.store.pictures import sealed
    from distlm.tools.words.word_map import draw_map

    ids = [each for group in groups for each in group] or space.commonest(
        among or _DEFAULT_MAP_WORDS
    ).tolist()
    positions = {index: at for at, index in enumerate(dict.fromkeys(ids))}
    if not 3 <= len(positions) <= _MAX_MAP_WORDS:
        cure = "change --count or --among"
        raise UserError(f"a map takes 3 to {_MAX_MAP_WORDS:,} words, not {len(positions):,}; {cure}")
    labels = [printable(space.word(index)) for index in positions]
    by_position = [[positions[each] for each in group] for group in groups]
    return sealed(draw_map(labels, space.directions[list(positions)], by_position, suffix))
