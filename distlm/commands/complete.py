"""`distlm complete` chooses among candidates for a gap in a sentence, and marks its choices against a key."""

from distlm.commands.paths import input_file
from distlm.config.schema import CompleteConfig
from distlm.scoring.handle import Handle
from distlm.tables import Row
from distlm.tools.completion import Accuracy, choose, marked, read_key, read_questions


def complete(
    model: Handle, questions: str, answers: str | None, config: CompleteConfig
) -> tuple[list[Row], Accuracy | None]:
    """Return each question's choice, and the accuracy if `answers` or the questions themselves have a key."""
    asked = read_questions(input_file(questions), config)
    if answers:
        asked = read_key(input_file(answers), asked, config)
    choices = choose(asked, model.open())
    return choices, marked(asked, choices)
