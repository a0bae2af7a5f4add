"""What a new process imports and traces."""

import json
import subprocess
import sys
from unittest import mock

import pytest

import fnllm
from fnllm import cli
from tests import engines

# Its last line has the modules that were imported, and the functions that were lowered.
SCRIPT = """
import json, sys
from fnllm.__main__ import run
lowered = []
if "generate" in sys.argv:
    from jax import monitoring

    @monitoring.register_event_duration_secs_listener
    def listen(event, duration, fun_name=None, **_):
        lowered.extend([fun_name] * event.endswith("mlir_module_duration"))

assert run() == 0
print(json.dumps([[name for name, x in sys.modules.items() if x], lowered]))
"""


def command(*arguments):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *arguments], text=True)
    *printed, last = output.splitlines()
    modules, lowered = json.loads(last)
    return printed, set(modules), lowered


def test_help_imports_no_large_library():
    printed, modules, _ = command("--help")
    assert printed[0].startswith("usage") and not modules & {"jax", "numpy", "pydantic"}


def test_every_public_name_is_found_and_listed():
    assert all(getattr(fnllm, name).__name__.endswith(name) for name in fnllm.__all__)
    assert set(fnllm.__all__) <= set(dir(fnllm)) and not hasattr(fnllm, "missing")


@pytest.mark.parametrize(
    ("flags", "expected"), [([], 0), (["--n=2"], None), (["--host_cache_bytes=64"], 64)]
)
def test_a_lone_sequence_has_no_host_tier_unless_asked(flags, expected):
    with mock.patch("fnllm.cli.generate.Engine", side_effect=fnllm.InputError) as engine:
        cli.main(["generate", "--model=M", "--prompt=Hi", *flags])
    assert engine.call_args.kwargs.get("host_cache_bytes") == expected


@pytest.mark.slow
def test_a_second_generate_lowers_no_program_and_imports_only_what_it_uses(tiny):
    flags = [f"--{name}={x}" for name, x in engines.options(tiny).items()]
    request = "--prompt=Hi", "--max_tokens=1", "--temperature=0", "--seed=0", "--json"
    first, second = (command("generate", f"--model={tiny}", *request, *flags) for _ in range(2))
    printed, modules, lowered = second
    assert printed == first[0] and lowered == ["jit(wrapped_callback)"]  # It makes the arena.
    unused = "fastapi", "llguidance", "optax", "pyarrow", "torch", "zmq"
    assert modules & {*unused, "fnllm.server", "fnllm.tools.compare", "fnllm.training"} == set()
