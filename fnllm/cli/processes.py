"""The flags by which a command joins the same command on other hosts, for a model that spans them.

The first process does the command's work, and the others follow its calls.
"""

import atexit
import contextlib
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator

import jax

from fnllm.config import options, validators
from fnllm.engine import followers
from fnllm.engine.engine import Engine
from fnllm.errors import InputError, error_context
from fnllm.option_models import Options, option
from fnllm.replicas import options as replica_options
from fnllm.runtime.multihost import SingleHost, among
from fnllm.validation import JsonObject, integer, show

JAX_HEARTBEAT_SECONDS = 100  # Its default.
EXIT_DELAY_SECONDS = 2  # Two of the longest waits between heartbeats.
# By the first type that fits an error. They are those of `cli.main`, except for a lost process.
EXIT_STATUSES = {
    BrokenPipeError: 141,
    ConnectionError: 1,
    InputError: 2,
    OSError: 2,
    KeyboardInterrupt: 130,
}


def _address(name: str, value: object) -> str:
    if value == "":
        return ""
    host, _, port = str(value).rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and len(port) <= 5):
        raise InputError(f"{name} must be HOST:PORT, not {show(value)}")
    validators.host(f"the host of {name}", host)
    return f"{host}:{integer(1, 2**16 - 1)(f'the port of {name}', int(port))}"


class ProcessOptions(Options, frozen=True):
    """They have the names of the arguments of `jax.distributed.initialize`."""

    coordinator_address: str = option(
        "", _address, "HOST:PORT of the first process, for a model that spans hosts."
    )
    coordinator_bind_address: str = option(
        "", _address, "HOST:PORT that the first listens on; unset, --coordinator_address."
    )
    num_processes: int = option(1, integer(1, 4096), "How many processes share the model.")
    process_id: int = option(0, integer(0), "Which of them this is, from 0.")

    def model_post_init(self, context: object, /) -> None:
        given = {name for name, x in self.given().items() if x != ""}
        needed = "coordinator_address", "num_processes", "process_id"
        if given and (missing := [x for x in needed if x not in given]):
            raise InputError(f"--{min(given)} needs --{' and --'.join(missing)}")
        if given and self.num_processes == 1:
            raise InputError("--coordinator_address has no effect with a single process")
        if self.process_id >= self.num_processes:
            raise InputError(f"--process_id must be below --num_processes, {self.num_processes}")


@contextlib.contextmanager
def joined(processes: ProcessOptions, engine_keywords: JsonObject) -> Iterator[SingleHost]:
    """Waits for the other processes, if there are any. Nothing may have used JAX before."""
    if processes.num_processes == 1:
        yield SingleHost()
        return
    replicas, engine_keywords = replica_options.split(engine_keywords)
    settings = options.parse(engine_keywords)
    if replicas.uses_ray:
        raise InputError("replicas on Ray cannot go with --coordinator_address")
    if settings.transfers_kv:
        raise InputError("--prefill_workers cannot go with --coordinator_address")
    bind_address = processes.coordinator_bind_address or processes.coordinator_address
    if processes.process_id == 0:
        _require_free(bind_address)
    # Gloo, which joins CPU devices, writes to file 1. Only Python's own output should stay there.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        processes.coordinator_address,
        processes.num_processes,
        processes.process_id,
        cluster_detection_method="deactivate",
        # JAX aborts every process when it misses one, so `peer_timeout` must pass first.
        heartbeat_timeout_seconds=math.ceil(JAX_HEARTBEAT_SECONDS + settings.peer_timeout),
        coordinator_bind_address=bind_address,
    )
    try:
        with among(tuple(range(processes.num_processes)), settings.peer_timeout) as hosts:
            _require_all_used(settings.tensor_parallel_size * settings.pipeline_parallel_size)
            yield hosts
    except BaseException as error:
        status = next((x for kind, x in EXIT_STATUSES.items() if isinstance(error, kind)), 1)
        atexit.register(_exit_alone, status)
        raise


def follow(engine: Engine) -> int:
    """After SIGTERM or Ctrl-C it asks the first process to stop, and follows it until then."""
    hosts = followers.hosts_of(engine)
    assert hosts

    def ask_to_stop(number: int, _: object) -> None:
        hosts.ask_to_stop()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, ask_to_stop)
    print(f"fnllm: process {jax.process_index()} is following the first", file=sys.stderr)
    followers.follow(engine)
    return 0


def _require_free(address: str) -> None:
    """JAX would crash if it could not listen, and would share a port with another coordinator."""
    host, _, port = address.rpartition(":")
    with error_context(f"the coordinator cannot listen on {address}"):
        socket.create_server((host, int(port))).close()


def _require_all_used(devices: int) -> None:
    if len({x.process_index for x in jax.devices()[:devices]}) < jax.process_count():
        raise InputError(
            f"the model takes {devices} of the {jax.device_count()} devices, which leaves a "
            "process with none; raise --tensor_parallel_size or --pipeline_parallel_size"
        )


def _exit_alone(status: int) -> None:
    """JAX's own exit would wait for the other processes, one of which may be lost."""
    sys.stdout.flush()
    sys.stderr.flush()
    if jax.process_index() == 0:  # When it goes, JAX aborts those that have not heard why.
        time.sleep(EXIT_DELAY_SECONDS)
    os._exit(status)
