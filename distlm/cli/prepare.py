"""The command that turns text into prepared data: `prepare`."""

import itertools
import logging
import posixpath
from typing import TYPE_CHECKING

from distlm.cli.arguments import CommandLine, option, takes_settings
from distlm.config.schema import PrepareConfig
from distlm.errors import UserError
from distlm.tables import printable

if TYPE_CHECKING:
    from distlm.data.preparation.samples import Preview

_PREVIEW_CHARACTERS = 100

log = logging.getLogger(__name__)


@takes_settings(
    "INPUT...", "Files, folders, globs or URIs of text, JSON, Parquet, Arrow, CSV or TSV, and settings."
)
def prepare(
    line: CommandLine,
    out: str | None = option("DATA", "The folder to write."),
    valid: list[str] | None = option("FILE", "Validation text, in place of split.valid."),
    test: list[str] | None = option("FILE", "Test text, in place of split.test."),
    corpus: str | None = option(
        "brown|ptb|wikitext2", "A standard corpus. INPUT is a copy, or it is downloaded."
    ),
) -> None:
    """Turn text into token shards and a vocabulary.

    \b
    Example:
      distlm prepare corpus.txt.gz --out data/corpus vocab.min_count=3
      distlm prepare 's3://bucket/crawl/*.jsonl.zst' --out s3://bucket/data text_field=body ray.address=auto
      distlm prepare --corpus brown --out data/brown
    """
    from distlm.data.standard import CORPORA
    from distlm.tools.prepare import prepare

    if max(len(valid or ()), len(test or ())) > 1:
        raise UserError("give --valid and --test once each; a folder or a quoted glob names several files")
    held_out = {name: paths[0] for name, paths in (("valid", valid), ("test", test)) if paths}
    if corpus not in (None, *CORPORA):
        raise UserError(
            f"there is no --corpus {corpus}; choose from {', '.join(CORPORA)}, or give your files as INPUT"
        )
    standard = CORPORA[corpus] if corpus else None
    settings = line.settings(PrepareConfig, standard.settings if standard else ())
    if not out or not (line.paths or corpus):
        raise UserError("give text files and a folder to write: distlm prepare INPUT... --out DATA")

    data, previews, _ = prepare(line.paths, held_out, out, settings, standard)
    print(f"{data}: a vocabulary of {data.vocab_size:,}")
    print(f"{'':6}{'records':>14}{'tokens':>16}{'unknown':>10}")
    for name, split in data.manifests[0]["splits"].items():
        unknown = split["oov"] / max(split["tokens"], 1)
        print(f"{name:6}{split['records']:>14,}{split['tokens']:>16,}{unknown:>10.2%}", flush=True)
    _show_previews(previews)


def _show_previews(previews: list["Preview"]) -> None:
    """Log each record above its tokens. Standard output keeps to the table, which programs may read."""
    for file, group in itertools.groupby(previews, lambda preview: preview.file):
        log.info("\n%s begins", printable(posixpath.basename(file)))
        for preview in group:
            for label, text in ("read", preview.text), ("tokens", " | ".join([*preview.tokens, "</s>"])):
                more = "..." * (len(text) > _PREVIEW_CHARACTERS)
                log.info("  %-8s%s%s", label, printable(text[:_PREVIEW_CHARACTERS]), more)
