import json
import os
import subprocess
import sys
from unittest import mock

import jax
import pytest

from experiments import shapes
from fnllm import cli
from fnllm.memory import probe
from tests import checkpoints, engines
from tests.machines import GIB, TABLE, gpu

SPARK = "--device_quota 81.68GiB --host_available 93.58GiB --memlock unlimited --integrated"


@pytest.fixture
def run(capsys, tmp_path):
    """Runs `fnllm plan`. The model M is a folder with nothing but a config."""
    (tmp_path / "config.json").write_text(json.dumps(checkpoints.CONFIG))

    def run(line):
        with mock.patch.dict(os.environ):
            status = cli.main(["plan", *(str(tmp_path) if x == "M" else x for x in line.split())])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def plan(run):
    def plan(line):
        status, out, err = run(f"{line} --json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return plan


@pytest.mark.parametrize("case", TABLE)
def test_the_table(plan, case):
    def sizes(*each):
        return ",".join(x if isinstance(x, str) else f"{x}GiB" for x in each)

    made = plan(
        f"--device_quota {sizes(case.device_quota)} --host_available {sizes(*case.available)} "
        f"--memlock {sizes(case.memlock)} --{'no' * (not case.shared)}integrated "
        f"--local_ranks {case.ranks}"
    )
    assert made["host_quota_bytes"] == pytest.approx(case.host_quota * GIB, abs=1)
    assert made["host_bound_by"] == case.bound_by
    assert ["host_cache_bytes" in x for x in made["warnings"]] == [True] * (case.host_quota == 0)


def test_text_names_the_limit_that_bound(run):
    status, out, _ = run(f"{SPARK} --local_ranks 1")
    assert status == 0
    assert "Host quota: 5.95 GiB, bound by host_memory" in out


@pytest.mark.parametrize("limit", ["memlock", "pinned_limit"])
def test_a_limit_that_is_given_counts_on_a_machine_without_a_gpu(plan, limit):
    made = plan(f"--device_quota 9GiB --host_available 99GiB --{limit} 5GiB")
    assert (made["host_bound_by"], made["pinned_bytes"]) == (limit, 2**32)


def test_defaults_follow_the_machine_that_is_planned_for(plan):
    names = "dtype", "page_size", "max_num_seqs", "max_num_batched_tokens"
    on_gpu, on_cpu = plan("--model M --device_memory 8GiB"), plan("--model M --device cpu")
    assert [on_gpu[x] for x in names] == ["bfloat16", 64, 256, 8192]
    assert [on_cpu[x] for x in names] == ["float32", 16, 32, 256]


def test_it_counts_requests(plan):
    line = "--model M --device cpu --device_quota 24MiB --block-size 32"  # 512 pages.
    assert plan(line)["requests"] == {"4096": 4, "1024": 16, "256": 64}
    assert plan(f"{line} --request_length 33")["requests"] == {"4096": 4, "33": 256}


def test_it_agrees_with_the_engine(plan, engine, tiny):
    given = engines.options(tiny)
    del given["num_scheduler_steps"], given["skip_tokenizer_init"]
    found = engine.sizing.readings
    flags = " ".join(f"--{name}={value}" for name, value in given.items())
    with mock.patch.object(probe, "read", return_value=found):
        made = plan(f"--model {tiny} {flags} --host_available {found.host_available}")
    expected = json.loads(engine.sizing.to_json())
    assert made == expected | {"readings": expected["readings"] | {"in_container": False}}


def test_it_reads_a_gpu_without_preallocating(plan):
    def read(_):
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        return gpu()

    with mock.patch.object(probe, "read", read):
        assert plan("--model M")["bound_by"] == "device_memory"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give --model, or --device_quota"),
        ("--device_quota 0", "device_quota must be a size"),
        ("--device_quota 8GiBs", "device_quota must be a size"),
        ("--device_quota 8GiB --memlock -1", "memlock, unless unknown or unlimited, must be"),
        ("--device_quota 8GiB --host_available 8GiB,", "host_available, unless"),
        ("--device_quota 8GiB --local_ranks 0", "local_ranks must be"),
        ("--device_quota 8GiB --max_num_seqs 4", "--max_num_seqs needs --model"),
        ("--device_quota 8GiB --request_length 4", "--request_length needs --model"),
        (f"{SPARK} --host_cache_bytes 20GiB", "host_cache_bytes is 20.00 GiB, but only"),
        ("--model M --device_quota 1GiB --kv_cache_memory_bytes 1GiB", "give only one"),
        ("--model M --policy static_batch", "Unknown command line flag 'policy'"),
        ("--model M --device cpu --integrated", "describes a GPU"),
        ("--model M --device_memory unknown", "give --device_memory or --device_quota"),
        ("--model M --device_memory 1KiB", "the weights need"),
        ("--model M --request_length 5000", "request_length must be an integer from 1 to 4096"),
        ("--model M --device_memory 8GiB --page_size 24", "a page size of 16, 32 or"),
        ("--model M --device cpu --kernels pallas", "needs bfloat16 or float16"),
        ("--model M --kv_pool_ratio 0.8,0.2", "one number per pool"),
    ],
)
def test_bad_usage_is_one_line(run, line, cause):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_deepseek_r1_over_a_cluster(run, plan, tmp_path):
    shapes.write_config("DeepSeek-R1", tmp_path)
    cluster = "--model M --device_memory 126GiB --memlock unlimited --host_available 1800GiB,400GiB"
    cluster += " --quantization none"
    found = plan(f"{cluster} --tensor_parallel_size 16")
    assert found["readings"]["local_ranks"] == 8
    # A sixteenth of 671 billion parameters, and copies of what leads into the latents.
    assert 1 < found["device_bytes"]["weights"] / (2 * 671e9 / 16) < 1.03
    assert found["device_bytes"]["arena"] == found["pages"][0] * 64 * 61 * (512 + 64) * 2
    assert (found["host_bound_by"], found["host_quota_bytes"]) == ("pinned_limit", 64 * GIB // 8)
    found = plan(f"{cluster} --tensor_parallel_size 16 --pinned_limit 1024GiB")
    assert (found["host_bound_by"], found["host_quota_bytes"]) == ("host_memory", 400 * GIB // 16)

    status, _, err = run(f"{cluster} --tensor_parallel_size 8")
    assert status == 2 and "on each device in bfloat16, but only 126.00 GiB" in err


@pytest.mark.mma
def test_what_the_pallas_kernels_refuse_is_refused_with_a_remedy(run, plan, tmp_path):
    config = json.loads((shapes.write_config("Qwen3.5-9B", tmp_path) / "config.json").read_text())
    heads = {"head_dim": 80, "num_attention_heads": 16, "num_key_value_heads": 16}
    config.get("text_config", config).update(heads)
    (tmp_path / "config.json").write_text(json.dumps(config))
    line = "--model M --device_memory 60GiB --host_available 900GiB --tensor_parallel_size 8"
    status, _, err = run(f"{line} --page_size 16")
    assert status == 2 and "each of 8 devices" in err and "2048 elements, not 5120" in err
    # Before JAX 0.11.2, no number of devices has attention for heads of this size.
    fewer = "tensor_parallel_size=4, or " * (jax.__version_info__ >= (0, 11, 2))
    assert f"use {fewer}kernels=xla" in err
    assert plan(f"{line} --kernels portable")["tensor_parallel_size"] == 8


def test_a_command_leaves_an_installed_torch_alone(tiny, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (about := tmp_path / "torch-2.13.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: torch\nVersion: 2.13.0\n")
    command = [sys.executable, "-m", "fnllm", "plan", f"--model={tiny}", "--json"]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert json.loads(shown)["pages"]


def test_importing_and_help_start_no_backend():
    script = "from fnllm import cli; raise SystemExit(cli.main(['plan', '--help']))"
    environ = os.environ | {"JAX_PLATFORMS": "none_such"}  # Starting any backend would raise.
    shown = subprocess.check_output([sys.executable, "-c", script], env=environ, text=True)
    assert "--host_available" in shown
