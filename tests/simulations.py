"""Helpers for the simulator's tests. Each new set of sizes or policy compiles a program."""

import numpy as np

import fnllm
from fnllm.tools.simulate.cost_model import Costs
from fnllm.tools.simulate.options import OF_ENGINE
from tests import engines, traces

FREE = dict.fromkeys(Costs._fields, 0)
# Four of these outgrow the pool, and they share prefixes that end inside a page.
CROWDED = "synthetic:requests=14,input=450-800,output=40-160,prefix=150,prefixes=2"


def simulate(folder, workload, sizes=None, **keywords):
    """At the sizes of `engines.make(folder, **sizes)`."""
    given = engines.options(folder, **sizes or {})
    given = {name: x for name, x in given.items() if name in OF_ENGINE}
    return fnllm.simulate(folder, workload, **given | {"dtype": "float32"} | keywords)


def assert_jumps_equal_steps(folder, workload, sizes=None, **keywords):
    """Every request's times to the nanosecond, and every figure. Returns the summary."""
    jumping, stepping = (
        simulate(folder, workload, sizes, jump=x, **keywords) for x in (True, False)
    )
    np.testing.assert_equal(jumping.table, stepping.table)
    summary = jumping.summary()
    assert summary["jumped_steps"] > 0
    assert stepping.summary() == summary | {"jumped_steps": 0}
    return summary


def assert_follows_the_engine(folder, workload, trace, sizes=None):
    """With every request sent at once, no decision depends on the clock. Returns the summary."""
    with engines.make(folder, trace=trace, **{"overlap": True} | (sizes or {})) as engine:
        real = fnllm.run_workload(engine, workload)
    found = simulate(folder, workload, sizes)
    for column in "status", "output_tokens", "cached_tokens", "preemptions":
        assert found.table[column].tolist() == real.table[column].tolist(), column
    assert found.summary()["steps"] == len(traces.read(trace, "steps"))
    return found.summary()
