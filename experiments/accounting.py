"""Does it matter whether admission charges the requests that are in transfer?

Simulates a twelve-GPU run of DeepSeek-R1 under both accountings, each with the other as its shadow,
and prints the tables of docs/simulation.md. `experiments.twelve_ranks` runs a small one for real.

python -m experiments.accounting --part arms --part map
"""

import tempfile
import time
from pathlib import Path
from typing import Any

from absl import app, flags

import fnllm
from experiments import shapes

PROMPT, OUTPUT = 131_072, 8_192
WORKLOAD = f"synthetic:requests=512,input={PROMPT},output={OUTPUT}"
MULTIPLIERS = 1, 2, 4
REQUEST_BYTES = (PROMPT + OUTPUT) * 70_272

KNOWN = {
    "concurrency": 256,
    "ranks": 8,
    "prefill_workers": 1,
    "max_tokens_in_buffer": 131_104,
    "page_size": 64,
    "policy": "guaranteed_no_evict",
    "shadow_when": "transferring",
}
ASSUMED = {
    "device": "flops=2.5e15,bandwidth=8TB,memory=288GB",
    "link_bandwidth": "100GB",
    "dtype": "bfloat16",
    "max_model_len": PROMPT + OUTPUT,
    "max_num_seqs": 64,
    "enable_prefix_caching": False,
    "transfer_timeout": 86_400,
    "prefill_options": {
        "pipeline_stages": 4,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 16_384,
        "kv_cache_memory_bytes": "90GB",
    },
}
HELD = 16  # The requests that a decode rank's pool has room for.
# What to change, for the map. An output is 0.06 of a request.
CHANGES: dict[str, dict[str, Any]] = {
    **{f"{n} slots": {"max_num_seqs": n} for n in (64, 16, 8, 4, 2)},
    **{f"a pool of {n} requests": {"held": n} for n in (15.97, 15.85, 3.97)},
}
PREFILL_WORKERS = 1, 8


def run(
    model: Path, charged: bool, multiplier: int, held: float = HELD, **more: Any
) -> dict[str, Any]:
    keywords: dict[str, Any] = KNOWN | ASSUMED | more
    return fnllm.simulate(
        model,
        WORKLOAD,
        kv_cache_memory_bytes=round(held * REQUEST_BYTES),
        transfer_budget_multiplier=multiplier,
        charge_in_transfer=charged,
        shadow={"charge_in_transfer": not charged},
        **keywords,
    ).summary()


def print_arms(model: Path) -> None:
    names = "in transfer", "multiplier", "output tokens/s", "median first token, s", "verdict"
    _head(*names, "steps examined", "differed", "in execution", "seconds to simulate")
    for multiplier in MULTIPLIERS:
        for charged in True, False:
            began = time.perf_counter()
            x = run(model, charged, multiplier)
            ranks = x["shadow"]["ranks"]
            _row(
                "charged" if charged else "skipped",
                multiplier,
                f"{x['throughput']['output_tokens_per_second']:.2f}",
                f"{x['latency_seconds']['time_to_first_token']['p50']:,.0f}",
                f"`{x['shadow']['verdict']}`",
                *(f"{sum(y[k] for y in ranks):,}" for k in ("examined", "differing", "executed")),
                f"{time.perf_counter() - began:.0f}",
            )
    _head("cost", "decode rank, s", "prefill worker, s")
    for name, seconds in x["rank"]["costs"].items():
        _row(f"`{name}`", f"{seconds:.3g}", f"{x['prefill']['costs'][name]:.3g}")


def print_map(model: Path) -> None:
    cells = [(n, x) for n in PREFILL_WORKERS for x in (MULTIPLIERS[0], MULTIPLIERS[-1])]
    _head("each rank has", *(f"{n} prefill, multiplier {x}" for n, x in cells))
    for name, change in CHANGES.items():
        _row(name, *(_cell(model, x, prefill_workers=n, **change) for n, x in cells))


def _cell(model: Path, multiplier: int, **more: Any) -> str:
    """The verdict, and unless it is moot, what the older accounting does to throughput."""
    charged = run(model, True, multiplier, **more)
    if (verdict := charged["shadow"]["verdict"]) in ("nonbinding", "masked"):
        return f"`{verdict}`"
    both = charged, run(model, False, multiplier, **more)
    new, old = (x["throughput"]["output_tokens_per_second"] for x in both)
    return f"`{verdict}`, {old / new - 1:+.1%}"


def _head(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n|{' --- |' * len(names)}")


def _row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = shapes.write_config("DeepSeek-R1", Path(folder))
        for part in flags.FLAGS.part:
            PARTS[part](model)


PARTS = {"arms": print_arms, "map": print_map}

if __name__ == "__main__":
    flags.DEFINE_multi_enum("part", list(PARTS), list(PARTS), "A table to make.")
    app.run(main)
