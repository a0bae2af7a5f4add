"""A part's figures: as it yields them, as they are saved, and as Markdown."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# A header, and then rows of a name and figures. None leaves a cell empty, as does a short row.
Rows = Iterator[tuple[Any, ...]]


class Table(NamedTuple):
    machine: str
    header: list[str]
    rows: list[list[Any]]

    def markdown(self) -> str:
        width = len(self.header)
        lines = [line(x, width) for x in (self.header, ["---"] * width, *self.rows)]
        return "\n".join([*lines, "", f"*{self.machine}*"])


def line(cells: Sequence[Any], width: int) -> str:
    padded = *cells, *[None] * (width - len(cells))
    return f"| {' | '.join(map(_cell, padded))} |"


def _cell(x: str | float | None) -> str:
    if x is None or isinstance(x, str):
        return x or ""
    decimals = 0 if isinstance(x, int) or x >= 1000 else 1 if x >= 100 else 2
    return f"{x:,.{decimals}f}"


def load(folder: Path) -> dict[str, Table]:
    """By names such as `decode on gpu`."""
    found = (json.loads(x.read_text("utf-8")) for x in sorted(folder.glob("measured-*.json")))
    return {name: Table(**table) for tables in found for name, table in tables.items()}


def save(folder: Path, platform: str, tables: dict[str, Table]) -> None:
    """Each platform has a file of its own, since their figures come from different machines."""
    own = {name: x._asdict() for name, x in tables.items() if name.endswith(f" on {platform}")}
    text = json.dumps(own, indent=1, sort_keys=True, ensure_ascii=False)
    (folder / f"measured-{platform}.json").write_text(text + "\n", "utf-8")
