"""The scripts in examples/ run from the command line, on the tiny model."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fnllm
from examples import calculator
from tests import checkpoints, engines

pytest.importorskip("flax")
pytest.importorskip("matplotlib")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def command(name, model, output, *flags):
    return [
        sys.executable,
        "-m",
        f"examples.{name}",
        f"--model={model}",
        f"--output={output}",
        *flags,
    ]


def run(name, model, output, *flags):
    arguments = command(name, model, output, *flags)
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plot = output / "curve.png" if output.is_dir() else output
    assert plot.read_bytes().startswith(b"\x89PNG")
    return done.stdout


@pytest.fixture(scope="module")
def arithmetic(tmp_path_factory):
    """A random model that mostly writes `1`, `+` and `=`, so that some of its calls are valid."""
    weights, vocab = checkpoints.tensors(), checkpoints.byte_tokenizer().get_vocab()
    weights["model.embed_tokens.weight"][:, 0] = 100
    weights["lm_head.weight"][:, 0] = 0
    for text, bias in {"1": 1.0, "+": 0.92, "=": 0.92}.items():
        weights["lm_head.weight"][vocab[text]] = 0
        weights["lm_head.weight"][vocab[text], 0] = bias
    return checkpoints.write(tmp_path_factory.mktemp("arithmetic"), weights=weights)


def test_grpo_resumes_with_the_same_bits_after_a_kill(arithmetic, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    flags = "--steps=4", "--epochs=2", "--prompts=2", "--group=16", "--evaluate_every=2"
    printed = run("grpo", arithmetic, whole, *flags)
    compiled = re.findall(r"compiling the gradient for (\d+)", printed)
    assert 1 <= len(compiled) == len(set(compiled)) <= 3
    curve = json.loads((whole / "curve.json").read_text())
    assert curve[1]["kl"] == 0 < min(x["kl"] for x in curve[2:])
    assert [i for i, x in enumerate(curve) if "held_out" in x] == [0, 2, 4]
    assert len(fnllm.load_adapter(whole / "adapter", fnllm.load(arithmetic)[0])) == 21

    arguments = command("grpo", arithmetic, killed, *flags)
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        next(x for x in process.stdout if x.startswith("step 2:"))
        process.kill()  # While step 2's checkpoint is being written.
    assert not (killed / "curve.json").exists()
    assert re.match("resuming after step [1-3]", run("grpo", arithmetic, killed, *flags))
    for file in "curve.json", "adapter/adapter_model.safetensors":
        assert (killed / file).read_bytes() == (whole / file).read_bytes()

    refused = subprocess.run([*arguments, "--seed=1"], cwd=ROOT, capture_output=True, text=True)
    assert refused.returncode and "has --seed=0" in refused.stderr


def test_the_calculators_tokens_are_masked(arithmetic):
    with engines.make(arithmetic) as engine:
        episodes = calculator.run_episodes(
            engine, [calculator.Problem(1, 1, 1)] * 200, range(200), 1
        )
        for x, scores in zip(episodes, engine.score([x.tokens for x in episodes]), strict=True):
            others = [token for token, sampled in zip(x.tokens, x.mask, strict=True) if not sampled]
            replies = "".join(f" {result}" for result in x.results)
            assert engine.tokenizer.decode(others) == f"<s>{x.problem.prompt}{replies}"
            assert x.logprobs == (x.mask * np.array([0, *scores])).tolist()
    assert {x.reward for x in episodes} == {0, 0.1, 1.1}


def test_both_policies_do_what_they_are_for(tiny, tmp_path):
    printed = run("policies", tiny, tmp_path / "plot.png", "--kv_cache_memory_bytes=528KiB")
    built_in, custom = re.findall(r"step ([\d.]+), cached tokens (.*)", printed)
    assert float(custom[0]) < float(built_in[0])
    assert (built_in[1], custom[1]) == ("[0, 0, 0]", "[0, 99, 99]")
    for name in "admission", "eviction":
        assert len((ROOT / "examples" / f"{name}.py").read_text().splitlines()) < 30


def test_the_steering_vector_has_an_effect(tiny, tmp_path):
    printed = run("steering", tiny, tmp_path / "plot.png", "--layer=1")
    assert len(set(re.findall(r"log odds (\S+):", printed))) > 1


def test_the_nnx_step_learns(tiny, tmp_path):
    printed = run("flax_nnx", tiny, tmp_path / "plot.png", "--steps=60")
    rewards = [float(x) for x in re.findall(r"reward (.*)", printed)]
    assert sum(rewards[-5:]) / 5 > rewards[0] + 0.2
