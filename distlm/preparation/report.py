"""Tell the user what `prepare` met in the text."""

import logging

from distlm.corpus.vocabulary import MARKS
from distlm.preparation.scan import Findings

log = logging.getLogger(__name__)


def report(found: Findings, may_change_tokenizer: bool) -> None:
    for message in found.warnings():
        log.warning("%s", message)
    if marked := found.marked_records:
        log.info(
            f"dropped <s> and </s> from around {marked:,} record{'s' * (marked > 1)}; distlm adds its own"
        )
    counts = {mark: sum(part.reserved[mark] for part in found.parts) for mark in MARKS}
    if listed := ", ".join(f"{count:,} {mark}" for mark, count in counts.items() if count):
        is_expected = not counts["<s>"] + counts["</s>"]  # Published corpora have their rare words as <unk>.
        level = logging.INFO if is_expected else logging.WARNING
        log.log(level, "the text has reserved tokens, which count as the unknown word: %s", listed)

    first_files: dict[str, str] = {}
    for sample in found.samples:
        for hint in sample.form_hints + sample.token_hints * may_change_tokenizer:
            first_files.setdefault(hint, sample.file)
    for hint, file in first_files.items():
        log.warning("%s %s", file, hint)
    if first_files:
        log.info("to prepare the text again, delete the data or choose a new --out")
