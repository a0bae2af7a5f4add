"""`fnllm verify`, and through it the exactness of windows, the host tier and rebalances."""

import dataclasses
import functools
import importlib.util
import json
import random
import re

import pytest

import fnllm
from fnllm import cli
from fnllm.runtime.cpu_offload import CpuOffloader
from fnllm.tools.verify import local
from fnllm.tools.verify.disturbances import DISTURBANCES, INTRUDERS
from tests import checkpoints, engines

BY_NAME = {x.name: x for x in DISTURBANCES}
# Few sizes of step, so there is little to compile.
SIZES = {"max_model_len": 96, "max_num_batched_tokens": 8}
FLAGS = [f"--{name}={value}" for name, value in SIZES.items()]


# Each set of switches is an engine to compile, so most tests have them all on at once.
ON = {"tier": True, "overlap": True, "speculation": True}
ALL_ON = [
    *(BY_NAME[x]._replace(**ON) for x in ("chunks", "batching", "prefix hit", "scoring")),
    *(x for x in DISTURBANCES if x._replace(**ON) == x and not (x.workers or x.stages)),
]


@pytest.fixture(scope="module")
def model(request):
    return request.getfixturevalue("tiny" if engines.CHECKPOINT else "gemma")


@pytest.fixture
def all_on(monkeypatch):
    """The command runs `ALL_ON` alone."""
    monkeypatch.setattr(local, "verify", functools.partial(local.verify, disturbances=ALL_ON))


@pytest.mark.slow
def test_every_disturbance_happens_and_changes_nothing(model, capsys):
    assert cli.main(["verify", f"--model={model}", "--json", *FLAGS]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = {x["disturbance"]: x for x in report["disturbances"]}
    assert report["ok"]
    assert list(rows) == list(BY_NAME)
    # Only Hopper has the two special kernels, and four stages need four layers.
    optional = {x.name for x in DISTURBANCES if x.kernel or x.stages == 4}
    optional |= set() if importlib.util.find_spec("ray") else {"replica loss"}
    run = [x for name, x in rows.items() if name not in optional or x["ok"] is not None]
    assert {(x["happened"], x["verdict"]) for x in run} == {(True, "identical")}
    assert rows["rebalance, overlap"]["evidence"]["live pages moved"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("deepseek_v3", {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}),
        ("kimi_linear", {"tensor_parallel_size": 2}),
        ("qwen3_moe", {}),
        ("qwen3_5_moe_text", {}),
        ("qwen3_5_text", {}),
        ("granitemoehybrid", {}),
    ],
    ids=[
        "experts and latents in FP8",
        "a hybrid with experts on a mesh",
        "experts",
        "the delta rule with experts",
        "the delta rule",
        "Mamba-2",
    ],
)
@pytest.mark.optimized
def test_other_families_are_exact(checkpoint_of, model_type, options):
    assert_exact(checkpoint_of(model_type), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3"},
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "mistral", "sliding_window": 40},
        {"model_type": "qwen2"},
        {"model_type": "phi3", "partial_rotary_factor": 0.75, "pad_token_id": 0},
    ],
    ids=lambda x: x["model_type"],
)
def test_families_of_llamas_shape_are_exact(tmp_path, config):
    assert_exact(checkpoints.write_any(tmp_path, "qwen3", config))


def assert_exact(folder, **options):
    outcomes = list(local.verify(folder, ALL_ON, **options, **SIZES))
    assert [x for x in outcomes if x.ok is False] == []
    assert {x.reason for x in outcomes if x.ok is None} <= {"the model has one pool"}


def at_random(engine, references, rng):
    """Yields completions, of requests that go on from some token of a reference run."""
    intruders, pools, salt = [], len(engine.kv_pool_ratio), str(rng.random())

    def submit(x, start):
        tokens = x.prompt_token_ids + x.token_ids
        if start < len(tokens):
            params = dataclasses.replace(x.params, max_tokens=rng.randint(1, len(tokens) - start))
            engine.submit(tokens[:start], params, cache_salt=salt)

    for _ in range(120):
        chance = rng.random()
        if chance < 0.08:
            x = rng.choice(references)
            submit(x, len(x.prompt_token_ids) + rng.choice([0, rng.randrange(len(x.token_ids))]))
        elif chance < 0.13 and pools > 1:
            engine.rebalance([rng.random() ** 3 for _ in range(pools)])
        elif chance < 0.25 and not intruders:
            params = engines.greedy(None)
            intruders = [engine.submit([0], params, priority=-1) for _ in range(INTRUDERS)]
        elif chance > 0.85:
            for intruder in intruders:
                engine.cancel(intruder)
            intruders = []
        for out in engines.completions(engine.step()).values():
            yield out
            # Its next turn starts from its final state, which may have ended among drafts.
            submit(references[out.seed], len(out.prompt_token_ids) + len(out.token_ids))
        engines.assert_conserved(engine)
    for intruder in intruders:
        engine.cancel(intruder)
    yield from engines.completions(engines.drain(engine)).values()


@pytest.mark.slow
def test_a_random_mix_of_disturbances_changes_nothing(model):
    weightless = {} if any(model.glob("*.safetensors")) else {"load_format": "dummy"}
    setup = local.set_up(model, weightless if engines.CHECKPOINT else SIZES)
    with fnllm.Engine(model, **setup.alone) as engine:
        references = engine.generate(setup.prompts, setup.params)
    with local.started(model, setup.disturbed(**ON)) as engine:
        for seed in range(6):
            for out in at_random(engine, references, random.Random(seed)):
                whole = references[out.seed]
                known = len(out.prompt_token_ids) - len(whole.prompt_token_ids)
                part = slice(known, known + out.params.max_tokens)
                for name in "token_ids", "logprobs", "top_logprobs":
                    assert getattr(out, name) == getattr(whole, name)[part]
            engines.assert_clean(engine)
        assert "suspended" in engines.reasons(engine)
        for name in "reused", "restored", *["moved"] * (len(engine.kv_pool_ratio) > 1):
            assert any(getattr(x, name) for x in engine.decisions)
        assert any(0 < x.accepted < x.drafts for x in engine.decisions)


@pytest.mark.slow
@pytest.mark.usefixtures("all_on")
def test_a_corrupted_page_fails(gemma, capsys, monkeypatch):
    def corrupting(self, copies):
        loads = begin_loads(self, copies)
        for load in loads[-1:]:
            load.pages[0] = load.pages[0].at[0, 1, 0, 0, 0].add(0.01)
        return loads

    begin_loads = CpuOffloader.begin_loads
    monkeypatch.setattr(CpuOffloader, "begin_loads", corrupting)
    assert cli.main(["verify", f"--model={gemma}", *FLAGS]) == 1
    verdicts = dict(
        re.findall(r"^([a-z ]+)[a-z, ]*? *happened +(\w+)", capsys.readouterr().out, re.M)
    )
    verdicts = {name.strip(): verdict for name, verdict in verdicts.items()}
    assert verdicts["chunks"] == "identical"
    assert "identical" not in (verdicts["host restore"], verdicts["suspension"])


@pytest.mark.slow
@pytest.mark.usefixtures("all_on")
def test_logits_that_are_not_finite_fail_every_row(tmp_path, capsys):
    weights = checkpoints.tensors("gemma3_text")
    weights["model.embed_tokens.weight"][::8] = float("nan")
    folder = checkpoints.write(tmp_path, weights=weights, model_type="gemma3_text")
    assert cli.main(["verify", f"--model={folder}", *FLAGS]) == 1
    *lines, summary = capsys.readouterr().out.splitlines()
    assert all("logits were not finite" in line for line in lines)
    assert summary == f"0 passed, {len(ALL_ON)} failed"


@pytest.mark.slow
def test_a_disturbance_that_did_not_happen_is_no_pass(gemma):
    [outcome] = local.verify(gemma, [BY_NAME["suspension"]._replace(tier=False)], **SIZES)
    assert (outcome.happened, outcome.verdict, outcome.ok) == (False, "untested", False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max_model_len=40"], "max_model_len of 64"),
        (["--max_model_len=1000000"], "max_model_len for this model"),
        (["--max_num_seqs=2"], "max_num_seqs of 8"),
        (["--policy=static_batch"], "policy"),
    ],
)
def test_bad_usage_is_refused(gemma, capsys, flags, cause):
    assert cli.main(["verify", f"--model={gemma}", *flags]) == 2
    assert cause in capsys.readouterr().err
