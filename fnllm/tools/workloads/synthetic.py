"""A workload from a description such as `synthetic:requests=512,input=256-2048,output=128`."""

import numpy as np

from fnllm.errors import InputError
from fnllm.tools.workloads.trace_readers import to_integer, to_length
from fnllm.tools.workloads.workload import MAX_DAYS, MAX_LENGTH, MAX_REQUESTS, MAX_SECONDS, Workload
from fnllm.validation import integer, number, show

SCHEME = "synthetic"
EXAMPLE = f"{SCHEME}:requests=512,input=256-2048,output=128"

_REQUIRED = "requests", "input", "output"
_KEYS = *_REQUIRED, "rate", "prefix", "prefixes", "seed"


def make(description: str) -> Workload:
    """From what follows the colon."""
    settings = _settings(description)

    def count(name: str, low: int, high: int) -> int:
        return integer(low, high)(name, to_integer(name, settings.get(name, low)))

    requests, seed = count("requests", 1, MAX_REQUESTS), count("seed", 0, 2**63 - 1)
    prefix, prefixes = count("prefix", 0, MAX_LENGTH), count("prefixes", 1, MAX_REQUESTS)
    inputs, outputs = _range("input", settings["input"]), _range("output", settings["output"])
    if prefix > inputs[0]:
        raise InputError(f"prefix ({prefix}) is part of the input, which may be only {inputs[0]}")
    if prefixes > 1 and not prefix:
        raise InputError("prefixes needs prefix, the number of tokens in each")
    # A stream for each column, so that changing one setting leaves the other columns alone.
    for_time, for_input, for_output, for_prefix = np.random.default_rng(seed).spawn(4)
    return Workload(
        time=_times(requests, settings.get("rate"), for_time),
        input_length=for_input.integers(*inputs, requests, endpoint=True),
        output_length=for_output.integers(*outputs, requests, endpoint=True),
        line=np.arange(1, requests + 1),
        first_block=for_prefix.permutation(requests) % prefixes,
        block_count=np.full(requests, int(prefix > 0)),
        block_ids=np.arange(prefixes, dtype=np.uint64),
        block_tokens=max(prefix, 1),  # A prefix is one block, so it is exact in tokens.
        seed=seed,
    )


def _settings(description: str) -> dict[str, str]:
    settings = {}
    for setting in filter(str.strip, description.split(",")):
        key, equals, value = (x.strip() for x in setting.partition("="))
        if not equals:
            raise InputError(f"expected name=value, not {show(setting)}, as in {EXAMPLE}")
        if (key := key.lower()) not in _KEYS:
            raise InputError(f"unknown setting {show(key)}; there are {', '.join(_KEYS)}")
        if key in settings:
            raise InputError(f"{key} is given twice")
        settings[key] = value
    if missing := [key for key in _REQUIRED if key not in settings]:
        raise InputError(f"{missing[0]} is missing; write it as in {EXAMPLE}")
    return settings


def _range(name: str, text: str) -> tuple[int, int]:
    """Both ends are included."""
    low, _, high = text.partition("-")
    ends = [to_length(name, x) for x in ((low, high) if low and high else (text, text))]
    if ends[0] > ends[1]:
        raise InputError(f"{name} must go from low to high, not {show(text)}")
    return ends[0], ends[1]


def _times(requests: int, rate: str | None, rng: np.random.Generator) -> np.ndarray:
    if rate is None:
        return np.zeros(requests)
    try:
        value: float | str = float(rate)
    except ValueError:
        value = rate
    gaps = rng.standard_exponential(requests - 1) / number(1e-6, 1e9)("rate", value)
    time = np.concatenate([[0.0], gaps.cumsum()])
    if time[-1] > MAX_SECONDS:
        raise InputError(f"{requests} requests at rate={rate} span more than {MAX_DAYS} days")
    return time
