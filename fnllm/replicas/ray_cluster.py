"""Connects this process to Ray: the user's own, a cluster at an address, or a private one here."""

import contextlib
import os
import secrets
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, worker
from ray._private.authentication_test_utils import reset_auth_token_state

from fnllm.errors import InputError, error_context
from fnllm.threads import in_background

_LOOPBACK_NAMES = "127.0.0.1", "localhost"


class _Connection:
    """A process can have only one, so its Engines share it. The last to close disconnects."""

    def __init__(self) -> None:
        self.lock, self.users, self.address = threading.Lock(), 0, ""
        self.resources = contextlib.ExitStack()


_connection = _Connection()


@contextlib.contextmanager
def connected(address: str) -> Iterator[bool]:
    """Yields whether this is the private Ray, which has only fnllm's actors and this machine."""
    with _connection.lock:
        is_users = ray.is_initialized() and not _connection.users
        if is_users:
            _require_same(address, ray.get_runtime_context().gcs_address)
        elif _connection.users:
            _require_same(address, _connection.address or "a private one")
        else:
            _connection.resources.enter_context(_initialized(address))
            _connection.address = address
        _connection.users += not is_users
    try:
        yield not (is_users or _connection.address)
    finally:
        with _connection.lock:
            _connection.users -= not is_users
            if not (is_users or _connection.users):
                _connection.resources.close()


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Ray's nodes that start within it listen on loopback, want a token, and contact no one."""
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",  # One for each core would only take memory.
        "RAY_worker_niceness": "0",  # At Ray's 15, any busy process would starve a replica.
        "RAY_memory_monitor_refresh_ms": "0",  # A replica plans to fill the memory.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    # Even with the dashboard and usage reporting off, Ray's API server asks three clouds' metadata
    # addresses where it runs. No option leaves that process out, and actors do not need it.
    no_api_server = mock.patch.object(node.Node, "start_api_server")
    # Under `uv run`, Ray would copy the working directory, and have uv install packages in it.
    no_uv = mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    with (
        _environment(variables),
        _taking_loopback_as_given(),
        no_api_server,
        no_uv,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", r"os\.fork")  # JAX's. Ray forks only to exec.
        reset_auth_token_state()  # Ray read the environment when it was imported.
        yield


def call(fn: Callable[..., Any], *args: object, **keywords: object) -> Any:
    """For Ray's functions, which would start a Ray of their own after the user's `ray.shutdown`."""
    if not ray.is_initialized():
        raise ConnectionError("Ray has been shut down")
    return fn(*args, **keywords)


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """`mock.patch.dict` would end by emptying the environment, under the user's other threads."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _taking_loopback_as_given() -> contextlib.AbstractContextManager[object]:
    """Otherwise Ray replaces 127.0.0.1 with the address that has a route to 8.8.8.8."""
    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def _printing_to_stderr() -> contextlib.AbstractContextManager[object]:
    """Ray would report a worker's death on standard output, among a command's results."""
    show = worker.print_to_stdstream

    def on_stderr(data: dict[str, Any], ignore_prefix: bool) -> None:
        show(data | {"is_err": True}, ignore_prefix)

    return mock.patch.object(worker, "print_to_stdstream", on_stderr)


@contextlib.contextmanager
def _initialized(address: str) -> Iterator[None]:
    with contextlib.ExitStack() as resources:
        starting, has_shut_down = Future[None](), threading.Event()
        resources.callback(has_shut_down.set)
        keywords: dict[str, Any] = {"address": address or "local", "logging_level": "ERROR"}
        settings: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if not address:
            folder = tempfile.TemporaryDirectory(
                prefix="ray-", dir=os.environ.get("RAY_TMPDIR"), ignore_cleanup_errors=True
            )
            keywords |= {"include_dashboard": False, "_temp_dir": resources.enter_context(folder)}
            keywords["resources"] = {"TPU": 0}  # To describe one, Ray asks Google's metadata.
            resources.callback(reset_auth_token_state)
            settings = on_loopback()
        elif address.partition(":")[0] in _LOOPBACK_NAMES:
            settings = _taking_loopback_as_given()
        resources.enter_context(_printing_to_stderr())
        resources.callback(_handle_sigterm_again, _exit_in_order, signal.SIG_DFL)
        resources.callback(ray.shutdown)
        what = f"cannot join Ray at {address}" if address else "cannot start Ray"
        # Ray sets this variable, which would make the user's `breakpoint()` start Ray's debugger.
        debugger = _environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")})
        with error_context(what), settings, debugger:
            in_background(lambda: _init_and_stay(keywords, starting, has_shut_down))
            try:
                starting.result()
            finally:
                starting.exception()  # After Ctrl-C too, the settings must last until its end.
        _handle_sigterm_again(signal.SIG_DFL, _exit_in_order)
        yield


def _init_and_stay(keywords: dict[str, Any], starting: Future[None], end: threading.Event) -> None:
    """Linux ends Ray's processes with the thread that started them, so that thread must last."""
    try:
        ray.init(**keywords)
    except BaseException as error:
        starting.set_exception(error)
    else:
        starting.set_result(None)
        end.wait()


def _handle_sigterm_again(old: object, new: Any) -> None:
    """Ray's start and its end replace Python's handler. If that was `old`, it becomes `new`."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, new if handler is old else handler)


def _exit_in_order(number: int, frame: object) -> None:
    """A sudden end would leave Ray's folder and its agents behind."""
    signal.signal(number, signal.SIG_DFL)
    sys.exit(128 + number)


def _require_same(wanted: str, current: str) -> None:
    if wanted not in ("", "auto", current):
        raise InputError(f"ray_address is {wanted}, but this process has another Ray: {current}")
