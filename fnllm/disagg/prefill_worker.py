"""The prefill worker: in this process, or in child processes that end when their parent does."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import cloudpickle
import jax

from fnllm import platforms
from fnllm.config import options
from fnllm.core import model_source, startup
from fnllm.core.model_source import ModelSource
from fnllm.errors import InputError
from fnllm.models import registry
from fnllm.models.checkpoint import hub
from fnllm.threads import in_background

SHUTDOWN_SECONDS = 5  # For a child to complete its trace.


class PrefillWorker:
    """Computes prompts for Engines that list its `address` in `prefill_workers`.

    It serves from a thread of its own until it is closed. The options are in docs/distributed.md.
    """

    def __init__(self, model: hub.ModelName, **keywords: object) -> None:
        from fnllm.disagg.kv_producer import KvProducer

        settings = options.parse(keywords, options.PrefillOptions)
        assert isinstance(settings, options.PrefillOptions)
        startup.check_devices()
        source = model_source.find(model, settings)
        startup.claim_trace_folder(settings.trace)
        with contextlib.ExitStack() as resources:
            core, self.sizing = startup.start(source, settings, resources)
            if platforms.current().warm_up:  # Or the first requests would time out.
                core.warm_up(prefill_only=True)
            host, port = settings.transfer_host, settings.transfer_port
            producer = KvProducer(core, host, port, self.sizing.link_buffer_bytes)
            resources.callback(producer.close)
            serve = functools.partial(self._serve, producer.step, resources.pop_all())
        self.address, self._closing = producer.address, threading.Event()
        self._ended = in_background(serve)

    def wait(self) -> None:
        """Returns once the worker is closed, or raises what stopped it."""
        self._ended.result()

    def close(self) -> None:
        """Drops every job, and frees the weights and the KV cache."""
        self._closing.set()
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _serve(self, step: Callable[[], None], resources: contextlib.ExitStack) -> None:
        with resources:
            while not self._closing.is_set():
                step()


@contextlib.contextmanager
def start_children(
    source: ModelSource, settings: options.EngineOptions, keywords: Mapping[str, object]
) -> Iterator[Callable[[], Sequence[str]]]:
    """Starts the prefill workers that the options ask for, and yields a wait for all addresses."""
    inherited = {k: v for k, v in settings.given().items() if k not in options.DECODE_ONLY}
    for name in "policy", "eviction":  # Only a name can be sent.
        inherited[name] = keywords[name] if isinstance(keywords.get(name), str) else None
    inherited["revision"] = None  # The source's name has it.
    if settings.drafter:  # A worker drafts nothing, but it fills a head's KV, and lays out pages.
        inherited["drafter"] = "mtp" if settings.uses_mtp else None
        inherited["speculative_tokens"] = settings.drafts(None)
    inherited["host_cache_bytes"] = settings.host_cache_bytes or 0
    inherited["tensor_parallel_size"] = source.model.devices
    running = () if isinstance(settings.prefill_workers, int) else settings.prefill_workers
    families = cloudpickle.dumps(registry.user_families()).hex() if settings.children else ""
    with contextlib.ExitStack() as stack:
        children, shutdown_seconds = [], SHUTDOWN_SECONDS if settings.trace else 0
        for i in range(settings.children):
            trace = settings.trace and os.path.join(settings.trace, f"prefill-{i}")
            arguments = [os.fspath(source.name), inherited | {"trace": trace}, families]
            children.append(stack.enter_context(_child(arguments, shutdown_seconds)))
        yield lambda: list(map(_address, children)) or running


@contextlib.contextmanager
def _child(arguments: Sequence[object], shutdown_seconds: float) -> Iterator[subprocess.Popen[str]]:
    flags = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    variables = {x.upper(): str(jax.config.values[x]) for x in flags if jax.config.values[x]}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the parent, which may survive it.
    ) as child:
        try:
            print(json.dumps(arguments), file=child.stdin, flush=True)
            yield child
        finally:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                child.communicate(timeout=shutdown_seconds)  # Which closes its input.
            child.kill()


def _address(child: subprocess.Popen[str]) -> str:
    assert child.stdout
    reply = json.loads(child.stdout.readline() or "{}")
    if "address" not in reply:
        why = reply.get("error") or f"its exit status was {child.wait()}; is the memory taken?"
        raise InputError(f"a prefill worker did not start: {why}")
    return reply["address"]


def main() -> None:
    model, keywords, families = json.loads(input())
    worker = None

    def end_with_parent() -> None:
        sys.stdin.read()
        threading.Timer(SHUTDOWN_SECONDS, os._exit, [0]).start()
        try:
            if worker:
                worker.close()
        finally:
            os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            for name, family in cloudpickle.loads(bytes.fromhex(families)).items():
                registry.register_family(name, family)
            worker = PrefillWorker(model, **keywords)
    except InputError as error:
        print(json.dumps({"error": str(error)}), flush=True)
    else:
        print(json.dumps({"address": worker.address}), flush=True)
        worker.wait()
