"""The scripts in examples/ run from the command line, on the tiny model."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fnllm

pytest.importorskip("flax")
pytest.importorskip("matplotlib")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def run(name, model, output, *flags):
    command = [sys.executable, "-m", f"examples.{name}", f"--model={model}", f"--output={output}"]
    done = subprocess.run([*command, *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plot = output / "curve.png" if output.is_dir() else output
    assert plot.read_bytes().startswith(b"\x89PNG")
    return done.stdout


def test_grpo_saves_a_curve_and_an_adapter(tiny, tmp_path):
    run("grpo", tiny, tmp_path, "--steps=2", "--epochs=2")
    curve = json.loads((tmp_path / "curve.json").read_text())
    assert [list(points) for points in curve.values()] == [["1", "2"], ["0", "2"]]
    assert len(fnllm.load_adapter(tmp_path, fnllm.load(tiny)[0])) == 21


def test_the_tool_loop_masks_the_tools_tokens(tiny, tmp_path):
    printed = run("tool_loop", tiny, tmp_path / "plot.png", "--episodes=32")
    assert re.search(r"[1-9]\d* tokens to train on, [1-9]\d* from the tool", printed)


def test_both_policies_do_what_they_are_for(tiny, tmp_path):
    printed = run("policies", tiny, tmp_path / "plot.png", "--kv_cache_memory_bytes=528KiB")
    built_in, custom = re.findall(r"step ([\d.]+), cached tokens (.*)", printed)
    assert float(custom[0]) < float(built_in[0])
    assert (built_in[1], custom[1]) == ("[0, 0, 0]", "[0, 99, 99]")
    for name in "admission", "eviction":
        assert len((ROOT / "examples" / f"{name}.py").read_text().splitlines()) < 30


def test_the_nnx_step_learns(tiny, tmp_path):
    printed = run("flax_nnx", tiny, tmp_path / "plot.png", "--steps=60")
    rewards = [float(x) for x in re.findall(r"reward (.*)", printed)]
    assert sum(rewards[-5:]) / 5 > rewards[0] + 0.2
