"""Engines for the tests. Each new set of sizes costs a compilation, so there are few.

FNLLM_TEST_MODEL names a checkpoint's folder for the exactness tests, at a GPU's default sizes.
FNLLM_TEST_PROMPTS names JSON Lines with `prompt_token_ids`, to use in place of random tokens.
"""

import dataclasses
import functools
import json
import math
import os
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import serialize_executable

import fnllm
from fnllm.models.checkpoint import loader
from fnllm.models.kv_layout import arrange
from tests import checkpoints, invariants

CHECKPOINT, PROMPTS = os.environ.get("FNLLM_TEST_MODEL"), os.environ.get("FNLLM_TEST_PROMPTS")
PAGE, SLOTS, BUDGET = (64, 256, 2048) if CHECKPOINT else (16, 4, 256)
LONGEST = 2304
PAGES, STATES = 2560 // PAGE, 12
# Output of only two tokens repeats itself, so that the n-gram drafter has guesses.
TWO_TOKENS = {"logit_bias": {5: 100, 6: 100}}
SMALL = {"max_model_len": 192, "max_num_batched_tokens": 8, "pages": 16}
# For a hybrid model with every feature on. The tests of adapters in a plain run share its programs.
HYBRID = SMALL | {"states": 5, "max_loras": 2, "max_lora_rank": 8}
COMBINED = HYBRID | {"speculative_tokens": 3, "host_cache_bytes": "4MiB", "num_scheduler_steps": 1}
ALONE = {
    "max_num_seqs": 1,
    "max_num_batched_tokens": LONGEST,
    "enable_prefix_caching": False,
    "overlap": False,
    "num_scheduler_steps": 1,
}


# Weights never change, so a large checkpoint is read only once.
read = functools.cache(loader.read) if CHECKPOINT else loader.read


def make(folder, **changes):
    with mock.patch.object(loader, "read", read):
        return fnllm.Engine(folder, **options(folder, **changes))


def options(folder, pages=PAGES, states=STATES, **changes):
    dtype = loader.resolve_dtype("bfloat16" if changes.get("dtype") == "bfloat16" else "auto")
    models = [loader.read_model(x) for x in (folder, changes.get("draft_model")) if x]
    devices = changes["mesh"].size if "mesh" in changes else changes.get("tensor_parallel_size", 1)
    models = [x.for_devices(devices) for x in models]
    fp8 = changes.get("kv_cache_dtype") == "fp8"
    layout, _ = arrange(models, PAGE, dtype, changes.get("speculative_tokens", 0), fp8)
    return {
        "page_size": PAGE,
        "max_model_len": LONGEST,
        "max_num_seqs": SLOTS,
        "max_num_batched_tokens": BUDGET,
        "num_scheduler_steps": 8 if CHECKPOINT else 3,
        "kv_cache_memory_bytes": layout.bytes_of((pages,) * layout.paged + (states,), dtype),
        "host_cache_bytes": 0,
        "skip_tokenizer_init": bool(CHECKPOINT),
    } | changes


class Reference:
    """Runs a request alone on a fresh engine: one chunk, no reuse, overlap or bursts."""

    def __init__(self, folder, **changes):
        self.folder, self.changes, self.known = folder, changes, {}

    def __call__(self, prompt, params, adapter=None):
        key = repr((prompt, params, adapter))
        if key not in self.known:
            with make(self.folder, **ALONE | self.changes) as engine:
                [self.known[key]] = engine.generate([prompt], params, adapter=adapter)
        return self.known[key]

    def check(self, *completions):
        for out in completions:
            assert bits(out) == bits(self(out.prompt_token_ids, out.params, out.adapter))


def bits(out):
    """Everything that must not depend on the engine. Equal floats have equal bits, but for -0."""
    fields = dataclasses.asdict(out)
    return {
        k: v
        for k, v in fields.items()
        if k not in ("cached_tokens", "request_id", "prompt_index", "index")
    }


@functools.cache
def given_prompts():
    lines = Path(PROMPTS).read_text().splitlines() if PROMPTS else []
    return [json.loads(line)["prompt_token_ids"] for line in lines]


def prompt(length, seed=0):
    rng = np.random.default_rng(seed)
    if not PROMPTS:
        return rng.integers(3, checkpoints.VOCAB, length).tolist()
    order = rng.permutation(len(given_prompts()))
    return [token for i in order for token in given_prompts()[i]][:length]


def greedy(max_tokens=4, **more):
    return fnllm.SamplingParams(
        **{"max_tokens": max_tokens, "temperature": 0, "seed": 0, "ignore_eos": True} | more
    )


def mesh(*shape):
    devices = np.array(jax.devices("cpu")[: math.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, tuple("xyz"[: len(shape)]))


def runner(engine):
    return engine._core.model_runner


def scheduler(engine):
    return engine._core.scheduler


def drain(engine, most_steps=2000):
    """Steps until the engine is idle, checking the pages after every step."""
    updates = []
    for _ in range(most_steps):
        if not engine.busy:
            return updates
        updates += engine.step()
        assert_conserved(engine)
    raise AssertionError(f"still busy after {most_steps} steps")


def completions(updates):
    return {(x.request_id, x.index): x.completion for x in updates if x.completion}


def reasons(engine):
    return {decision.reason for decision in engine.decisions}


def assert_conserved(engine):
    invariants.assert_conserved(runner(engine).config.scheduler, scheduler(engine).state)


def assert_clean(engine):
    assert not engine.busy
    invariants.assert_idle(runner(engine).config.scheduler, scheduler(engine).state)


class Compilations:
    """Counts the programs that are compiled, or taken from disk, inside a `with` block."""

    def __enter__(self):
        self.count, self.traced = 0, set()
        load = serialize_executable.deserialize_and_load

        def counted(*args):
            self.count += 1
            return load(*args)

        self.patch = mock.patch.object(serialize_executable, "deserialize_and_load", counted)
        self.patch.start()
        jax.monitoring.register_event_duration_secs_listener(self.listen)
        return self

    def listen(self, event, duration, fun_name=None, **_):
        if event.endswith("jaxpr_trace_duration"):
            self.traced.add(fun_name)
        self.count += event.endswith("backend_compile_duration")

    def __exit__(self, *exception):
        self.patch.stop()
        jax.monitoring.unregister_event_duration_listener(self.listen)
