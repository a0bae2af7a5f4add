"""Runs parts. PyTorch and JAX take turns in separate processes, since each keeps its memory."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from absl import logging

from experiments.benchmark import tables
from experiments.benchmark.parts import Part
from experiments.benchmark.processes import Jobs, in_turn

# A pool that grew piece by piece might have no room in one piece for the next engine's arena.
ONE_POOL = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_CLIENT_MEM_FRACTION": "0.85"}


def measure(
    parts: dict[str, Part], paths: dict[str, Path], seed: int
) -> Iterator[tuple[str, tables.Table]]:
    """The tables of the parts that do not fail. A group's baselines go first."""
    for _, members in itertools.groupby(parts.items(), lambda x: x[1].shares or x[0]):
        group, jobs = dict(members), Jobs()
        theirs = dict(in_turn({name: x.baseline for name, x in group.items() if x.baseline}))
        for name, part in group.items():
            given = {flag: paths[flag] for flag in part.paths} | (
                {"seed": seed} if part.seeded else {}
            )
            if name in theirs:
                logging.info("The baseline of %s: %s", name, theirs[name])
                jobs[name] = functools.partial(_tabulate, part.table, theirs[name], **given)
            elif not part.baseline:
                jobs[name] = functools.partial(_tabulate, part.table, **given)
        target = {"FNLLM_GPU_TARGET": part.gpu_target} if part.gpu_target else {}
        yield from in_turn(jobs, **target, **ONE_POOL if part.shares else {})


def _tabulate(table: Callable[..., tables.Rows], *args: Any, **given: Any) -> tables.Table:
    """Prints the rows as they come, so that a later failure does not hide them."""
    rows = table(*args, **given)
    header, kept = list(next(rows)), []
    print("\n" + tables.line(header, len(header)), flush=True)
    for row in rows:
        print(tables.line(row, len(header)), flush=True)
        kept.append([_plain(x) for x in row])
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}"
    return tables.Table(machine, header, kept)


def _plain(x: Any) -> str | float | None:
    return x if isinstance(x, str | int | None) else float(f"{x:.6g}")
