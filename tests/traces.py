"""A run in which everything happens, for the tests of traces and their readers."""

import fnllm
from tests import engines, workers
from tests.engines import greedy, prompt

SIZES = {"speculative_tokens": 0, "max_loras": 0, "max_num_batched_tokens": 16}


def record_eventful(gemma, folder):
    """Overlap, bursts, transfers, a deferral, cancellations, preemptions, scoring and a rebalance.

    Returns the closed engine.
    """
    prefill = workers.Prefill(gemma, **SIZES)
    given = workers.SIZES | SIZES | {"overlap": True, "host_cache_bytes": "1MiB", "trace": folder}
    given |= {"prefill_workers": [prefill.address], "transfer_timeout": 600}
    with prefill.worker, engines.make(gemma, **given, max_tokens_in_buffer=64) as engine:
        engine.submit(prompt(40, 9), greedy(100), request_id="cancelled")
        workers.until(engine.step)
        for i in range(4):
            params = greedy(110, temperature=0.8 * (i % 2), seed=i)
            engine.submit(prompt(32) + prompt(20 + i, i + 1), params, request_id=i)
        engine.submit(prompt(30, 8), greedy(), request_id="never started")
        engine.step()
        engine.cancel("cancelled")
        engine.cancel("never started")
        workers.until(engine.step)
        engine.rebalance([4, 1])
        workers.drain(engine)
        stop = fnllm.SamplingParams(max_tokens=9, logit_bias={70: 100}, seed=0)
        [plain] = engine.generate("<b>Stop</b> & go", stop)
        engine.generate("Stop", fnllm.SamplingParams(**vars(stop) | {"stop": plain.text[:2]}))
        engine.score([prompt(40)])
    return engine
