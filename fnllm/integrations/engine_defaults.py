"""How the back ends for trainers set up their Engine."""

from typing import Any

from fnllm.models.lora import lora_params

ADAPTER = "policy"  # The Engine's name for the adapter that is being trained.


def default_options(adapter: lora_params.Tree | None) -> dict[str, Any]:
    """The trainer says how to sample, and each update would empty a host tier."""
    options: dict[str, Any] = {"generation_config": "none", "host_cache_bytes": 0}
    if adapter:
        options |= {"max_loras": 1, "max_lora_rank": max(len(x["a"]) for x in adapter.values())}
    return options
