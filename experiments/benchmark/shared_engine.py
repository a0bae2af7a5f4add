"""The engine that parts share, since starting and compiling take longer than what they time."""

from typing import Any

import fnllm
from experiments.benchmark import decode_timing

LARGE, SMALL = "Llama-3.1-8B", "Qwen3-0.6B"
OPTIONS = {
    "kv_cache_memory_bytes": "36GiB",
    "host_cache_bytes": "8GiB",
    "max_num_batched_tokens": 8192,
}

_open: dict[tuple[Any, ...], fnllm.Engine] = {}  # A GPU has room for one.


def engine(shape: str, emptied: bool = True, **options: Any) -> fnllm.Engine:
    """It compiles what it is asked to run, and lasts until another is asked for."""
    key = shape, *options.items()
    if key not in _open:
        while _open:
            _open.popitem()[1].close()
        _open[key] = decode_timing.start(shape, **OPTIONS | options)
    elif emptied:
        _open[key].sleep()
        _open[key].wake_up()
    return _open[key]
