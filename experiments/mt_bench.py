"""Reads MT-Bench's questions."""

from pathlib import Path

from fnllm.cli import compare_files
from fnllm.errors import error_context
from fnllm.tools.compare.choices import field


def read(path: Path | str) -> list[list[str]]:
    """The turns of each question, from JSON Lines."""
    questions = []
    for place, row in compare_files.records(Path(path)):
        with error_context(f"{path}, {place} is not a question"):
            questions.append(field(dict(row), "turns", list))
    return questions
