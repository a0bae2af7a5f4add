"""The Engine's options for replicas."""

import re
from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError
from fnllm.option_models import Options, Requirement, declared, option
from fnllm.validation import integer, number, show

MOST_REPLICAS = 1024
_RAY = Requirement(lambda x: x.uses_ray, "data_parallel_size 1 and no ray_address")


def _address(name: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"|auto|[\w.-]{1,253}:[0-9]{1,5}", value):
        raise InputError(f"{name} must be HOST:PORT or auto, not {show(value)}")
    return value


class ReplicaOptions(Options, frozen=True):
    data_parallel_size: int = option(
        1, integer(1, MOST_REPLICAS), "Replicas of the engine, each in a Ray actor."
    )
    ray_address: str = option(
        "", _address, "The HOST:PORT of a Ray cluster for them, or auto; unset, Ray starts here."
    )
    ray_num_cpus: int | None = option(
        None,
        integer(1, 1024),
        "CPUs for each device of a replica: 1 in a cluster, or a share of this machine.",
        _RAY,
    )
    ray_num_gpus: float | None = option(
        None,
        number(0, 1),
        "GPUs for each device of a replica: 1 if Ray has any. 0.5 puts two on a GPU.",
        _RAY,
    )
    ray_timeout: float = option(
        120,
        number(0.1, 2_000_000),
        "Seconds to wait for Ray to place the replicas, at the start or when none is left.",
        _RAY,
    )

    @property
    def uses_ray(self) -> bool:
        return self.data_parallel_size > 1 or bool(self.ray_address)


def split(keywords: Mapping[str, Any]) -> tuple[ReplicaOptions, dict[str, Any]]:
    """These options, and the keywords that are left for each replica."""
    own = {name: x for name, x in keywords.items() if name in declared(ReplicaOptions)}
    return ReplicaOptions(**own), {name: x for name, x in keywords.items() if name not in own}
