"""Small checkpoints with layers enough for four stages, and requests that crowd an engine."""

import fnllm
from fnllm.models.checkpoint import loader
from fnllm.models.kv_layout import arrange, unit_bytes
from tests import checkpoints, engines
from tests.engines import greedy, prompt

RECURRENT, FULL = "linear_attention", "full_attention"
# Some stages have no layer in one of the pools.
KINDS = {
    "dense": ("qwen3", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "windowed": ("gemma3_text", {"num_hidden_layers": 4}),
    "hybrid": (
        "qwen3_5_text",
        {"num_hidden_layers": 4, "layer_types": [RECURRENT, FULL, RECURRENT, RECURRENT]},
    ),
    "experts": ("deepseek_v3", {"num_hidden_layers": 4}),
}
SIZES = engines.SMALL | {"states": 5, "num_scheduler_steps": 1}
STEM = prompt(100)
PROMPTS = [STEM, prompt(90, 1), STEM[:41] + prompt(9, 2), [5], STEM, prompt(20, 4)]
PARAMS = [
    greedy(24, logprobs=2, **engines.TWO_TOKENS),
    greedy(30, logprobs=2),
    fnllm.SamplingParams(max_tokens=20, seed=2, repetition_penalty=1.2, ignore_eos=True),
    fnllm.SamplingParams(max_tokens=24, seed=3, temperature=4, **engines.TWO_TOKENS),
    greedy(9),
    greedy(1),
]


def write(folder, kind):
    return checkpoints.write_any(folder, *KINDS[kind])


def options(folder, stages, **changes):
    """The arena has the pages that one stage would have, so engines can share a scheduler."""
    given = engines.options(folder, **SIZES | changes)
    model = loader.read_model(folder).for_devices(changes.get("tensor_parallel_size", 1))
    dtype, drafts = loader.resolve_dtype("auto"), changes.get("speculative_tokens", 0)
    layout, [whole] = arrange([model], engines.PAGE, dtype, drafts)
    units = given["kv_cache_memory_bytes"] // layout.unit_bytes(dtype)
    size = units * unit_bytes(layout, whole, dtype, stages)
    return given | {"kv_cache_memory_bytes": size, "pipeline_parallel_size": stages}


def start(folder, stages, **changes):
    return fnllm.Engine(folder, **options(folder, stages, **changes))


def start_worker(folder, stages, **changes):
    given = options(folder, stages, **changes)
    del given["num_scheduler_steps"], given["skip_tokenizer_init"]
    return fnllm.PrefillWorker(folder, **given)


def alone(engine, prompts=PROMPTS, params=PARAMS, **keywords):
    """Each request by itself, with nothing cached."""
    return [
        engine.generate([ids], own, cache_salt=f"alone {i}", **keywords)[0]
        for i, (ids, own) in enumerate(zip(prompts, params, strict=True))
    ]


def most_in_flight(engine):
    return 1 + max(engine._core.batches_by_lead)
