"""The deployment of `experiments.accounting`, run for real with a tiny model on twelve CPU devices.

A prefill worker of four pipeline stages feeds eight decode ranks, under both accountings, each with
the other as its shadow. The script fails unless every rank's verdict is the simulator's, every
result has one device's bits, and every trace replays. It prints a table of docs/simulation.md.

python -m experiments.twelve_ranks
"""

import concurrent.futures
import contextlib
import itertools
import json
import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import app, flags

import fnllm
from experiments import shapes
from fnllm.tools.workloads import formats

STAGES, SLOTS, PROMPT, OUTPUT = 4, 2, 128, 8
TINY_DEEPSEEK = shapes.SHAPES["DeepSeek-R1"] | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": STAGES,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "quantization_config": None,
}
SIZES: dict[str, Any] = {
    "max_model_len": PROMPT + OUTPUT,
    "max_num_seqs": SLOTS,
    "max_num_batched_tokens": PROMPT // STAGES,  # So one prompt can fill the pipeline.
    "page_size": 16,
    "kv_cache_memory_bytes": "2MiB",
    "host_cache_bytes": 0,
    "enable_prefix_caching": False,
    "policy": "guaranteed_no_evict",
    "overlap": True,  # As on a GPU.
}
RANK: dict[str, Any] = {
    "max_tokens_in_buffer": PROMPT,
    "transfer_timeout": 3600,  # The first transfers wait for the compiler.
    "shadow_when": "transferring",
}
DUMMY: dict[str, Any] = {"load_format": "dummy"}
PARAMS = fnllm.SamplingParams(max_tokens=OUTPUT, temperature=0, seed=0, ignore_eos=True)


class Deployment(NamedTuple):
    requests_per_slot: float
    multiplier: int


CASES = {
    "enough slots": Deployment(1, multiplier=4),
    "too few slots": Deployment(3, multiplier=4),
    "too few slots on half of the ranks": Deployment(1.25, multiplier=4),
    "too few slots, and a multiplier of 1": Deployment(3, multiplier=1),
}


def workload(case: Deployment, ranks: int) -> str:
    requests = round(case.requests_per_slot * SLOTS * ranks)
    return f"synthetic:requests={requests},input={PROMPT},output={OUTPUT}"


def simulated(model: Path, workload: str, ranks: int, options: dict[str, Any]) -> list[str]:
    """Each rank's verdict."""
    cluster = {"ranks": ranks, "prefill_workers": 1, "prefill_options": {"pipeline_stages": STAGES}}
    report = fnllm.simulate(model, workload, progress=False, **cluster, **options).shadow
    return [x.verdict for x in report.ranks]


def real(
    model: Path, prompts: list[list[int]], ranks: int, options: dict[str, Any], traces: Path
) -> tuple[list[str], list[fnllm.Completion]]:
    """Each rank's verdict, and each prompt's completion. Prompts go to the ranks in turn."""
    with contextlib.ExitStack() as stack:
        worker = fnllm.PrefillWorker(
            model, pipeline_parallel_size=STAGES, trace=traces / "prefill", **DUMMY, **SIZES
        )
        stack.enter_context(worker)

        def start(rank: int) -> fnllm.Engine:
            device = jax.devices()[STAGES + rank]
            engine = fnllm.Engine(
                model,
                mesh=jax.make_mesh((1,), ("model",), devices=[device]),
                prefill_workers=[worker.address],
                trace=traces / f"rank-{rank}",
                skip_tokenizer_init=True,
                **DUMMY,
                **options,
            )
            return stack.enter_context(engine)

        def serve(rank: int) -> list[fnllm.Completion]:
            return engines[rank].generate(prompts[rank::ranks], PARAMS, progress=False)

        engines = [start(rank) for rank in range(ranks)]
        with concurrent.futures.ThreadPoolExecutor(ranks) as threads:
            by_rank = list(threads.map(serve, range(ranks)))
    verdicts = [x.shadow_report.verdict for x in engines]
    return verdicts, [by_rank[i % ranks][i // ranks] for i in range(len(prompts))]


def compare(model: Path, case: Deployment, charged: bool, ranks: int, traces: Path) -> list[str]:
    """The ranks' verdicts, once everything has been checked."""
    options = SIZES | RANK | {"transfer_budget_multiplier": case.multiplier}
    options |= {"charge_in_transfer": charged, "shadow": {"charge_in_transfer": not charged}}
    requests = formats.read(description := workload(case, ranks))
    prompts = [requests.prompt(i, TINY_DEEPSEEK["vocab_size"]) for i in range(len(requests))]
    verdicts, completions = real(model, [x.tolist() for x in prompts], ranks, options, traces)
    if verdicts != (expected := simulated(model, description, ranks, options)):
        raise AssertionError(f"the ranks' verdicts are {verdicts}, but {expected} in simulation")
    with fnllm.Engine(model, skip_tokenizer_init=True, **DUMMY, **SIZES) as engine:
        for i, x in enumerate(completions):
            [alone] = engine.generate([x.prompt_token_ids], PARAMS, progress=False)
            if (x.token_ids, x.logprobs) != (alone.token_ids, alone.logprobs):
                raise AssertionError(f"request {i} differs from its run alone on one device")
    for trace in traces.iterdir():
        fnllm.assert_replays(trace)
    return verdicts


def main(_: list[str]) -> None:
    ranks = flags.FLAGS.ranks
    logging.getLogger("fnllm").setLevel(logging.WARNING)  # Or each engine logs its memory plan.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", STAGES + ranks)
    with tempfile.TemporaryDirectory() as scratch:
        (model := Path(scratch, "model")).mkdir()
        (model / "config.json").write_text(json.dumps(TINY_DEEPSEEK))
        traces = Path(flags.FLAGS.traces or Path(scratch, "traces"))
        print("| workload | requests | in transfer | verdicts, real and simulated |")
        print("| --- | --- | --- | --- |")
        for (i, (name, case)), charged in itertools.product(
            enumerate(CASES.items()), (True, False)
        ):
            accounting = "charged" if charged else "skipped"
            verdicts = compare(model, case, charged, ranks, traces / f"{i}-{accounting}")
            runs = (f"{len(list(same))} `{x}`" for x, same in itertools.groupby(verdicts))
            requests = len(formats.read(workload(case, ranks)))
            print(f"| {name} | {requests} | {accounting} | {', then '.join(runs)} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_integer("ranks", 8, "The decode ranks.", lower_bound=2)
    flags.DEFINE_string("traces", None, "A new folder in which to keep the traces.")
    app.run(main)
