"""Measures fnllm beside its baselines, and rewrites the tables and chart of docs/performance.md.

python -m experiments.benchmark                  # the parts that suit this machine
python -m experiments.benchmark --part decode    # one table; the others keep their figures
python -m experiments.benchmark --nomeasure      # the page and chart, from the saved figures
"""

import os
from pathlib import Path
from typing import Any

# This process shares the GPU with those that it starts.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses it beside its newer name.
os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")  # The experts take 57 GiB.

import jax
from absl import app, flags, logging

from experiments.benchmark import chart, measuring, page, parts, tables

DOCS = Path(__file__).parents[2] / "docs"

PARTS = flags.DEFINE_multi_enum("part", None, list(parts.PARTS), "A table to make; may repeat.")
MEASURE = flags.DEFINE_bool("measure", True, "Without it, only the saved figures are used.")
OUTPUT = flags.DEFINE_string("output", str(DOCS), "The folder for the figures, page and chart.")
SEED = flags.DEFINE_integer("seed", 0, "Draws the sweep's shape and sizes.", lower_bound=0)
flags.DEFINE_string("prompts", None, "JSON Lines with MT-Bench's `turns`.")
flags.DEFINE_string("azure", None, "Azure's conversation trace, as CSV.")
flags.DEFINE_string("mooncake", None, "Mooncake's conversation trace, as JSON Lines.")
flags.DEFINE_string("llama_cpp", None, "llama.cpp's source, built in its folder `build`.")
PATHS = sorted({flag for part in parts.PARTS.values() for flag in part.paths})


def chosen(given: dict[str, Any]) -> list[str]:
    """Unless they are named, the parts for this platform whose files are given."""
    suits = [name for name, x in parts.PARTS.items() if jax.default_backend() in x.platforms]
    has_paths = [name for name in suits if all(given[x] for x in parts.PARTS[name].paths)]
    return (given["part"] or has_paths) if given["measure"] else []


@flags.multi_flags_validator(["part", "measure", "seed", *PATHS])
def is_usable(given: dict[str, Any]) -> bool:
    if given["part"] and not given["measure"]:
        raise flags.ValidationError("--part has no effect with --nomeasure")
    for name in chosen(given):
        if jax.default_backend() not in parts.PARTS[name].platforms:
            raise flags.ValidationError(f"--part {name} does not run on a {jax.default_backend()}")
    if given["seed"] and not any(parts.PARTS[name].seeded for name in chosen(given)):
        raise flags.ValidationError("--seed has no effect without --part sweep")
    for flag in PATHS:
        readers = [name for name, part in parts.PARTS.items() if flag in part.paths]
        if any(name in chosen(given) for name in readers) != bool(given[flag]):
            raise flags.ValidationError(f"--{flag} and --part {' or '.join(readers)} go together")
        if given[flag] and not Path(given[flag]).exists():
            raise flags.ValidationError(f"--{flag} does not exist")
    return True


def main(_: list[str]) -> str | None:
    given, folder = flags.FLAGS.flag_values_dict(), Path(OUTPUT.value)
    (assets := folder / "assets").mkdir(parents=True, exist_ok=True)
    paths = {flag: Path(given[flag]) for flag in PATHS if given[flag]}
    left = {name: part for name, part in parts.PARTS.items() if name in chosen(given)}
    saved, platform = tables.load(DOCS / "assets") | tables.load(assets), jax.default_backend()
    logging.info("The parts to measure: %s", ", ".join(left) or "none")
    for name, table in measuring.measure(dict(left), paths, SEED.value):
        saved[f"{name} on {platform}"] = table
        tables.save(assets, platform, saved)
        del left[name]
    text = (DOCS / "performance.md").read_text("utf-8")
    (folder / "performance.md").write_text(page.rewrite(text, saved), "utf-8")
    chart.draw(saved, assets / "speed.png")
    return f"These parts failed: {', '.join(left)}" if left else None


if __name__ == "__main__":
    app.run(main)
