"""Prefill workers in processes of their own, which end when their parent does."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from fnllm.engine import options
from fnllm.engine.options import Options, PrefillOptions
from fnllm.engine.workers.prefill import PrefillWorker
from fnllm.errors import InputError
from fnllm.models import hub

# A child has the built-in policies, as a user's own cannot be sent to it.
_NOT_INHERITED = "policy", "eviction", "transfer_port"


@contextlib.contextmanager
def started(model: hub.ModelName, given: Options) -> Iterator[Callable[[], Sequence[str]]]:
    """Starts the prefill workers that are asked for, and yields a way to wait for all addresses.

    Enter it before JAX takes the accelerator's memory, which they all must share.
    """
    count = given.prefill_workers
    if not isinstance(count, int) or not count:
        yield lambda: count or ()
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{0.9 / (count + 1):.3f}")
    names = [x for x in options.names(PrefillOptions) if x not in _NOT_INHERITED]
    keywords = {name: getattr(given, name) for name in names if getattr(given, name) != ""}
    keywords["host_cache_bytes"] = given.host_cache_bytes or 0
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(_child([os.fspath(model), keywords])) for _ in range(count)]
        yield lambda: list(map(_address, children))


@contextlib.contextmanager
def _child(orders: list[Any]) -> Iterator[subprocess.Popen[str]]:
    settings = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    variables = {x.upper(): str(jax.config.values[x]) for x in settings if jax.config.values[x]}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the parent, which may survive it.
    ) as child:
        try:
            print(json.dumps(orders), file=child.stdin, flush=True)
            yield child
        finally:
            child.kill()


def _address(child: subprocess.Popen[str]) -> str:
    assert child.stdout
    said = json.loads(child.stdout.readline() or "{}")
    if "address" not in said:
        why = said.get("error") or f"its exit status was {child.wait()}"
        raise InputError(f"a prefill worker did not start: {why}")
    return said["address"]


def main() -> None:
    model, keywords = json.loads(input())
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            worker = PrefillWorker(model, **keywords)
    except InputError as error:
        print(json.dumps({"error": str(error)}), flush=True)
    else:
        print(json.dumps({"address": worker.address}), flush=True)
        worker.wait()
