"""Reads MT-Bench's questions."""

from pathlib import Path

from fnllm.analysis.choices import field
from fnllm.cli import saved
from fnllm.errors import blame


def read(path: Path | str) -> list[list[str]]:
    """The turns of each question, from JSON Lines."""
    questions = []
    for place, row in saved.records(Path(path)):
        with blame(f"{path}, {place} is not a question"):
            questions.append(field(dict(row), "turns", list))
    return questions
