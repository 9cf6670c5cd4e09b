from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.arguments import Cfg, ConfigDir, ConfigName, Resolve, load_or_show, split_arguments
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.corpus.dataset import Dataset


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT... [KEY=VALUE]...", help="Text files, a record a line, and settings."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DATA", help="The folder to write.")] = None,
    valid: Annotated[
        str | None, typer.Option(metavar="FILE", help="Validation text, in place of split.valid.")
    ] = None,
    test: Annotated[
        str | None, typer.Option(metavar="FILE", help="Test text, in place of split.test.")
    ] = None,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    resolve: Resolve = False,
) -> None:
    """Turn text into token shards and a vocabulary.

    \b
    Example:
      distlm prepare corpus.txt.gz --out data/corpus vocab.min_count=3
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import PrepareConfig
    from distlm.corpus.prepare import prepare
    from distlm.storage import Folder
    from distlm.tracking.progress import Meter

    inputs, overrides = split_arguments(arguments)
    config = load_or_show(Settings(PrepareConfig, overrides, config_dir, config_name), cfg, resolve)
    if not inputs or not out:
        raise UserError("give text files and a folder to write: distlm prepare INPUT... --out DATA")
    with closing(Meter()) as meter:
        data = prepare(
            inputs,
            Folder.for_output(out),
            config,
            valid,
            test,
            lambda done: meter.show(done, f"read {done:,} tokens"),
        )
    print(summary(data))


def summary(data: "Dataset") -> str:
    lines = [
        f"{data.folder}: a vocabulary of {data.vocab_size:,}",
        f"{'':6}{'records':>14}{'tokens':>16}{'unknown':>10}",
    ]
    for name, split in data.manifest["splits"].items():
        unknown = split["oov"] / max(split["tokens"], 1)
        lines.append(f"{name:6}{split['records']:>14,}{split['tokens']:>16,}{unknown:>10.2%}")
    return "\n".join(lines)
