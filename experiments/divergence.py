"""Measures `fnllm.compare` on real weights: does it pass rounding, and flag a wrong KV cache?

Every run is in bfloat16, and is judged against float32. The prompts are split in two. One half
gives the baseline and is never scored. The other gives a clean run in each round, and faulty runs
that vary the layer and the rows hit. A round's prompts are the last round's with the float32
answers appended, so that prefill is shared and every round scores new tokens.

The exit status is 1 unless a near tie is found and, under the baseline's thresholds and with the
`top=3` that bfloat16 calls for, at least 9 in 10 faulty runs are flagged and no clean one.
"""

import collections
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import transformers
from absl import app, flags, logging

import fnllm
from experiments import mt_bench
from experiments.planting import Runner

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
PROMPTS = flags.DEFINE_string("prompts", None, "JSON Lines with MT-Bench's `turns`.", required=True)
ROWS = flags.DEFINE_integer("rows", 64, "Prompts in a run.", lower_bound=2)
ROUNDS = flags.DEFINE_integer("rounds", 6, "Clean runs, each with faulty ones.", lower_bound=1)
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 12, "Tokens in an answer.", lower_bound=2)
SEED = flags.DEFINE_integer("seed", 1, "For the split, the layers, the rows and their donors.")

# Each round's faults, and one row in how many they hit.
FAULTS = [("one layer", n) for n in (64, 16, 4, 1)] + [("all layers", n) for n in (64, 16, 4)]

Outs = list[fnllm.Completion]


class Trial(NamedTuple):
    fault: str  # "none", "one layer" or "all layers".
    layer: int | None
    hit: list[int]  # In a clean run, every row.
    truth: Outs
    clean: Outs
    outs: Outs


def split(tokenizer: Any, rng: np.random.Generator) -> tuple[list[list[int]], ...]:
    """The shortest turns, each as a chat of its own, dealt at random to baseline and trials."""
    turns = dict.fromkeys(x for question in mt_bench.read(PROMPTS.value) for x in question)
    if len(turns) < 2 * ROWS.value:
        raise app.UsageError(f"--prompts has {len(turns)} distinct turns, not {2 * ROWS.value}")
    chats = [[{"role": "user", "content": turn}] for turn in turns]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    prompts.sort(key=len)
    halves = rng.permutation(2 * ROWS.value).reshape(2, -1)
    return tuple([prompts[i] for i in half] for half in halves)


def trials(
    wide: Runner, narrow: Runner, prompts: list[list[int]], rng: np.random.Generator
) -> Iterator[Trial]:
    layers, rows = itertools.cycle(rng.permutation(narrow.layers).tolist()), len(prompts)
    for round in range(ROUNDS.value):
        logging.info("round %d, after %.0f CPU seconds", round, time.process_time())
        truth, clean = wide.clean(prompts), narrow.clean(prompts)
        yield Trial("none", None, list(range(rows)), truth, clean, clean)
        for fault, one_in in FAULTS:
            layer = next(layers) if fault == "one layer" else None
            hit = rng.choice(rows, max(rows // one_in, 1), replace=False).tolist()
            donors = {row: (row + int(rng.integers(1, rows))) % rows for row in hit}
            # A row depends on no other, so those that are not hit keep their clean outputs.
            bad = narrow.faulty(donors, range(narrow.layers) if layer is None else [layer])
            outs = [bad.get(row, out) for row, out in enumerate(clean)]
            yield Trial(fault, layer, hit, truth, clean, outs)
        # With no layer hit, the same path must change no bit, or the faults would prove nothing.
        if not fnllm.compare(clean[0], narrow.faulty({0: 1}, [])[0], identical=True).ok:
            raise RuntimeError("a rerun without a fault differs from the clean run")
        prompts = [out.prompt_token_ids + out.token_ids for out in truth]


def show_clean(clean: list[Trial], tokenizer: Any) -> bool:
    """Prints the clean runs' figures, first near tie and failures. Returns whether one tied."""
    truth, outs = [x for run in clean for x in run.truth], [x for run in clean for x in run.outs]
    report = fnllm.compare(truth, outs)
    print("clean runs:", report)
    judged = list(zip(truth, report.rows, strict=True))
    ties = [(out, row) for out, row in judged if row.kind == "near_tie"]
    for out, row in ties[:1] + [(out, row) for out, row in judged if not row.ok]:
        before = tokenizer.decode((out.prompt_token_ids + out.token_ids[: row.position])[-16:])
        print(f"{row.kind} after {before!r}, with gaps {row.gaps}")
        for dtype, candidates in zip(["float32", "bfloat16"], row.candidates, strict=True):
            print(f"  {dtype}:", [(tokenizer.decode(x), round(y, 4)) for x, y in candidates])
    return bool(ties)


def tabulate(runs: list[Trial], baseline: tuple[Outs, Outs]) -> dict[str, list[bool]]:
    """Prints what each judge flags. Returns, by fault, which runs the scored one flags."""
    judges = {
        "tie rule alone": lambda x: fnllm.compare(x.truth, x.outs, max_drift=np.inf),
        "defaults": lambda x: fnllm.compare(x.truth, x.outs),
        "baseline": lambda x: fnllm.compare(x.truth, x.outs, baseline=baseline),
        "baseline, top 3": lambda x: fnllm.compare(x.truth, x.outs, baseline=baseline, top=3),
        "identical, to bfloat16": lambda x: fnllm.compare(x.clean, x.outs, identical=True),
    }
    print("| fault | rows hit |", " | ".join(f"{name}: runs, rows" for name in judges), "|")
    flagged = collections.defaultdict(list)
    for fault, hits in sorted({(x.fault, len(x.hit)) for x in runs}):
        group, cells = [x for x in runs if (x.fault, len(x.hit)) == (fault, hits)], []
        for name, judge in judges.items():
            reports = [judge(x) for x in group]
            whole = [not report.ok for report in reports]
            rows = [not y.rows[i].ok for x, y in zip(group, reports, strict=True) for i in x.hit]
            cells.append(f"{sum(whole)}/{len(whole)}, {sum(rows)}/{len(rows)}")
            flagged[fault] += whole if name == "baseline, top 3" else []
        print(f"| {fault} | {hits} |", " | ".join(cells), "|")
    for x in runs:
        if x.layer is not None:
            failed = sum(not row.ok for row in judges["baseline"](x).rows)
            print(f"layer {x.layer}: {failed} rows flagged, of {len(x.hit)} hit")
    return flagged


def main(_: list[str]) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL.value)
    rng = np.random.default_rng(SEED.value)
    held_out, scored = split(tokenizer, rng)
    longest = max(map(len, held_out + scored)) + ROUNDS.value * MAX_TOKENS.value
    sizes = ROWS.value, longest, MAX_TOKENS.value
    wide, narrow = (Runner(MODEL.value, dtype, *sizes) for dtype in ("float32", "bfloat16"))
    baseline = wide.clean(held_out), narrow.clean(held_out)
    print("baseline:", fnllm.compare(*baseline, baseline=baseline), flush=True)

    runs = list(trials(wide, narrow, scored, rng))
    found_tie = show_clean([x for x in runs if x.fault == "none"], tokenizer)
    flagged = tabulate(runs, baseline)
    clean, faulty = flagged["none"], flagged["one layer"] + flagged["all layers"]
    print(f"flagged: {sum(faulty)} of {len(faulty)} faulty runs,", end=" ")
    print(f"{sum(clean)} of {len(clean)} clean; {time.process_time():.0f} CPU seconds")
    return int(not found_tie or any(clean) or np.mean(faulty) < 0.9)


if __name__ == "__main__":
    app.run(main)
