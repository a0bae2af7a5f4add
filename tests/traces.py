"""A run in which everything happens, for the tests of traces and their readers.

`python -m tests.traces` records the pinned trace anew, after a deliberate change to a decision.
"""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
from pyarrow import parquet

import fnllm
from fnllm.tracing import explain, recorder, trace_format
from fnllm.tracing.reader import Trace
from tests import checkpoints, engines, workers
from tests.engines import greedy, prompt

PINNED = Path(__file__).parent / "data" / f"trace-v{trace_format.VERSION}"
# Both workers have one scheduler program, and the device programs of engine/test_pools.py.
SIZES = {
    "speculative_tokens": 0,
    "max_loras": 0,
    "max_num_batched_tokens": 16,
    "num_scheduler_steps": 1,
    "host_cache_bytes": "1MiB",
}


def decoder(gemma, prefill, **changes):
    """Its transfer gate lets four pages through."""
    given = {"prefill_workers": [prefill.address], "transfer_timeout": 600}
    return engines.make(gemma, **workers.SIZES | SIZES | given | changes, max_tokens_in_buffer=64)


def record_eventful(gemma, folder):
    """Overlap, transfers, a deferral, cancellations, preemptions, scoring and a rebalance.

    Returns the closed engine.
    """
    prefill = workers.Prefill(gemma, **SIZES)
    with prefill.worker, decoder(gemma, prefill, overlap=True, trace=folder) as engine:
        engine.submit(prompt(40, 9), greedy(100), request_id="cancelled")
        workers.until(lambda: engine.step(1))
        for i in range(4):
            params = greedy(110, temperature=0.8 * (i % 2), seed=i)
            engine.submit(prompt(32) + prompt(20 + i, i + 1), params, request_id=i)
        engine.submit(prompt(30, 8), greedy(), request_id="never started")
        engine.step()
        engine.cancel("cancelled")
        engine.cancel("never started")
        workers.until(lambda: engine.step(1))
        engine.rebalance([4, 1])
        workers.drain(engine)
        stop = fnllm.SamplingParams(max_tokens=9, logit_bias={70: 100}, seed=0)
        [plain] = engine.generate("<b>Stop</b> & go", stop)
        engine.generate("Stop", fnllm.SamplingParams(**vars(stop) | {"stop": plain.text[:2]}))
        engine.score([prompt(40)])
    return engine


def check(engine, folder, **given):
    """Closes the engine. Its trace must replay, and explain each request as the engine does."""
    engine.close()
    found = fnllm.assert_replays(folder, **given)
    told = [x for _, x in sorted(explain.explanations(Trace(folder)), key=lambda x: x[0])]
    live = {(str(x.key[0]), x.key[1]): x.key for x in engine._client.history._ended}
    assert live
    for key, x in {(x.request_id, x.index): x for x in told}.items():
        assert engine.explain(*live[key]) == dataclasses.replace(x, request_id=live[key][0])
    return found


def read(folder, table):
    """A table's rows, as a user of pyarrow gets them."""
    return parquet.read_table(folder / table).to_pylist()


def rewrite(path, change):
    """Has `change` alter the rows of a file, in place."""
    table = parquet.read_table(path)
    change(rows := table.to_pylist())
    parquet.write_table(pa.Table.from_pylist(rows, table.schema), path)


def pin():
    """Relative paths keep this machine's folders out of it, and long parts keep it small."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        (gemma := Path("gemma")).mkdir()
        checkpoints.write(gemma, model_type="gemma3_text")
        record_eventful(gemma, "cold")  # Compiling would fill the trace with idle steps.
        with mock.patch.object(recorder, "PART_SECONDS", (600, 600)):
            record_eventful(gemma, "trace")
        shutil.rmtree(PINNED, ignore_errors=True)
        shutil.copytree("trace", PINNED)


if __name__ == "__main__":
    pin()
