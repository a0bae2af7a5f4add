"""Reads MT-Bench's questions."""

import json
from pathlib import Path


def read(path: Path | str) -> list[list[str]]:
    """The turns of each question, from JSON Lines."""
    lines = Path(path).read_text("utf-8-sig").split("\n")
    return [json.loads(line)["turns"] for line in lines if line.strip()]
