"""Tell the user what `prepare` met in the text."""

import logging

from distlm.data.preparation.scan import Findings, describe_skipped
from distlm.data.readers.spans import JOINED, USUAL_WRAP
from distlm.data.vocabulary import MARKS

_FOUND_FORMS = {
    JOINED: "is hard-wrapped, so each paragraph is a record; record=line would keep its lines apart",
    "kaldi": "is read as Kaldi's text, without the id that starts each line",
}
_LONG_LINES = f"has very long lines, each of which falls in one split; cut them up with wrap={USUAL_WRAP}"

log = logging.getLogger(__name__)


def report(found: Findings, may_change_tokenizer: bool) -> None:
    if found.skipped:
        log.warning("%s", describe_skipped(found.skipped))
    for form, how in _FOUND_FORMS.items():
        if files := [sample.file for sample in found.samples if sample.format == form]:
            log.info("%s %s", files[0], how)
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
        if sample.has_long_lines:
            first_files.setdefault(_LONG_LINES, sample.file)
        for hint in sample.token_hints if may_change_tokenizer else []:
            first_files.setdefault(hint, sample.file)
    for hint, file in first_files.items():
        log.warning("%s %s", file, hint)
    if first_files:
        log.info("to prepare the text again, delete the data or choose a new --out")
