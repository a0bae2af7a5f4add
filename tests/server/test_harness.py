"""lm-evaluation-harness on a server, beside its own transformers backend. `-s` prints figures."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fnllm.inputs import input_processor
from fnllm.models.checkpoint import hub
from tests.server import servers

pytestmark = [pytest.mark.slow, pytest.mark.oracle]

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 32, "pages": 64}


def evaluate(folder, backend, **arguments):
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--device", "cpu"]
    command += ["--model_args", ",".join(f"{k}={v}" for k, v in arguments.items())]
    command += ["--include_path", "tests/server/tasks", "--tasks", "facts"]
    variables = os.environ | {"OPENAI_API_KEY": servers.KEY, "HF_DATASETS_OFFLINE": "1"}
    command += ["--log_samples", "--output_path", folder]
    subprocess.run(command, cwd=ROOT, env=variables, check=True)
    return read(folder)


def read(folder):
    """The scores, and the response to each task, context, and continuation or options."""
    [results], responses = folder.glob("*/results_*.json"), {}
    for path in folder.glob("*/samples_*.jsonl"):
        task = path.name.rpartition("_")[0]
        for row in map(json.loads, path.read_text("utf-8").splitlines()):
            for asked, [got] in zip(row["arguments"].values(), row["resps"], strict=True):
                responses[task, asked["arg_0"], str(asked["arg_1"])] = got
    return json.loads(results.read_text())["results"], responses


@pytest.mark.optimized
def test_scores_do_not_depend_on_concurrency_and_agree_with_transformers(tmp_path):
    pytest.importorskip("lm_eval")
    folder = hub.find(SMOL, weights=True)
    with servers.process(folder, **SIZES, num_scheduler_steps=1) as (client, _):
        place = {"base_url": f"{client.url}/v1/completions", "model": servers.NAME}
        place |= {"tokenizer": folder, "max_length": 256, "timeout": servers.PATIENCE}
        alone, together = (
            evaluate(tmp_path / str(n), "local-completions", **place, num_concurrent=n)
            for n in (1, 16)
        )
    assert alone == together
    _, theirs = evaluate(tmp_path / "hf", "hf", pretrained=folder, dtype="float32")
    assert_agree(alone[1], theirs, input_processor.load_tokenizer(folder).encode)


def assert_agree(ours, theirs, encode):
    assert ours.keys() == theirs.keys()
    errors = []
    for key, response in ours.items():
        if isinstance(response, str):
            assert response == theirs[key]
        else:
            (value, greedy), (their_value, their_greedy) = response, theirs[key]
            assert greedy == their_greedy
            errors.append(abs(float(value) - float(their_value)) / len(encode(key[-1])))
    print(f"{len(errors)} log-likelihoods differ by at most {max(errors):.1e} per token")
    assert max(errors) < 1e-3
