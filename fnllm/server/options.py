"""The server's own options."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fnllm.config import validators
from fnllm.errors import InputError
from fnllm.option_models import Converted, Options, option
from fnllm.sampling.params import MAX_CHOICES
from fnllm.server.tool_calls.formats import FORMATS
from fnllm.validation import boolean, integer, number, one_of, show, size


def _keys(name: str, value: object) -> tuple[str, ...]:
    """Its errors do not show the value."""
    keys = tuple(value if isinstance(value, list | tuple) else [value])
    if "" in keys:  # As from a variable that was meant to be set.
        raise InputError("the API key is empty; to serve without one, give none")
    if not all(isinstance(x, str) and re.fullmatch("[!-~]+", x) for x in keys):
        raise InputError(f"{name} must be printable ASCII without spaces")
    return tuple(map(str, keys))


def _adapters(name: str, value: Any) -> dict[str, str]:
    pairs = [str(x).partition("=")[::2] for x in value]
    if not all(map(all, pairs)) or len(dict(pairs)) < len(pairs):
        raise InputError(f"each of {name} must be NAME=FOLDER with a new name, not {show(value)}")
    return dict(pairs)


def _real_folder(name: str, value: object) -> str:
    folder = os.path.expanduser(validators.folder(name, value))
    if folder and not os.path.isdir(folder):
        raise InputError(f"{name} must be a folder that exists, not {show(folder)}")
    return folder and os.path.realpath(folder)


class ServerOptions(Options, frozen=True):
    host: str = option(
        validators.LOOPBACK, validators.host, "The address to listen on; 0.0.0.0 is all."
    )
    port: int = option(8000, integer(0, 2**16 - 1), "The port to listen on; 0 is any.")
    api_key: Converted[str | Sequence[str], tuple[str, ...]] = option(
        (), _keys, "A bearer token to require. FNLLM_API_KEY sets them too, between spaces."
    )
    served_model_name: str = option(
        "", validators.model_name, "What clients call it; unset, --model."
    )
    lora_modules: Mapping[str, str] = option(
        (), _adapters, "An adapter that clients may name as their model: NAME=FOLDER."
    )
    allowed_weights_dir: Converted[str | os.PathLike[str], str] = option(
        "", _real_folder, "Lets clients pause the server, and load weights from inside this folder."
    )
    tool_call_parser: str = option(
        "auto", one_of("auto", *FORMATS), f"{', '.join(FORMATS)}; auto reads the chat template."
    )
    max_body_bytes: Converted[int | str, int] = option("8MiB", size(1), "The largest request.")
    max_choices: int = option(
        128, integer(1, MAX_CHOICES), "Most choices in a request: its prompts times n."
    )
    max_pending_choices: int = option(
        4096, integer(1), "Most choices queued, running or being sent, in all requests."
    )
    max_echo_logprobs: int = option(
        2**20, integer(1), "Most logprobs of prompts in a reply, the likeliest tokens' included."
    )
    client_timeout: float = option(
        60, number(0.001, 2_000_000), "Seconds that a client may stall in sending or in reading."
    )
    shutdown_timeout: float = option(
        30, number(0, 2_000_000), "Seconds that requests have to finish after SIGTERM."
    )
    warm_up: bool | None = option(None, boolean, "Compile before serving: off on a CPU, or on.")

    def __repr_args__(self) -> list[tuple[str, object]]:
        return [(name, x) for name, x in vars(self).items() if name != "api_key"]
