from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.corpus.dataset import Dataset


@takes_settings(
    "INPUT...", "Files, folders, globs or URIs of text, JSON Lines, Parquet, CSV or TSV, and settings."
)
def command(
    line: CommandLine,
    out: Annotated[str | None, typer.Option(metavar="DATA", help="The folder to write.")] = None,
    valid: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Validation text, in place of split.valid.")
    ] = None,
    test: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Test text, in place of split.test.")
    ] = None,
    corpus: Annotated[
        str | None,
        typer.Option(metavar="brown", help="A standard corpus. INPUT is its archive, or it is downloaded."),
    ] = None,
) -> None:
    """Turn text into token shards and a vocabulary.

    \b
    Example:
      distlm prepare corpus.txt.gz --out data/corpus vocab.min_count=3
      distlm prepare 's3://bucket/crawl/*.jsonl.zst' --out s3://bucket/data text_field=body ray.address=auto
      distlm prepare --corpus brown --out data/brown
    """
    from distlm.commands.prepare import prepare, prepare_brown
    from distlm.config.schema import PrepareConfig, SplitConfig
    from distlm.corpus import brown
    from distlm.store.folder import Folder

    if max(len(valid or ()), len(test or ())) > 1:
        raise UserError("give --valid and --test once each; a folder or a quoted glob names several files")
    held_out = {name: paths[0] for name, paths in (("valid", valid), ("test", test)) if paths}
    if corpus not in (None, "brown"):
        raise UserError(f"there is no --corpus {corpus}; choose brown, or give your files as INPUT")
    inputs, config = line.paths, line.settings(PrepareConfig, brown.SETTINGS if corpus else ()).load()
    if not out or not (inputs or corpus):
        raise UserError("give text files and a folder to write: distlm prepare INPUT... --out DATA")
    folder = Folder.for_output(out)
    if not corpus:
        return print(summary(prepare(inputs, held_out, folder, config)))

    if len(inputs) > 1 or held_out or config.split != SplitConfig():
        raise UserError("--corpus brown has its own splits; give it one archive at most, and no other text")
    print(summary(prepare_brown(next(iter(inputs), None), folder, config)))


def summary(data: "Dataset") -> str:
    lines = [
        f"{data}: a vocabulary of {data.vocab_size:,}",
        f"{'':6}{'records':>14}{'tokens':>16}{'unknown':>10}",
    ]
    for name, split in data.manifests[0]["splits"].items():
        unknown = split["oov"] / max(split["tokens"], 1)
        lines.append(f"{name:6}{split['records']:>14,}{split['tokens']:>16,}{unknown:>10.2%}")
    return "\n".join(lines)
