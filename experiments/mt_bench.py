"""Reads MT-Bench's questions."""

from pathlib import Path

from fnllm.cli import saved_runs
from fnllm.errors import error_context
from fnllm.tools.compare.outputs import field


def read(path: Path | str) -> list[list[str]]:
    """The turns of each question, from JSON Lines."""
    questions = []
    for place, row in saved_runs.records(Path(path)):
        with error_context(f"{path}, {place} is not a question"):
            questions.append(field(dict(row), "turns", list))
    return questions
