"""A memory plan as plain data, and as text."""

import dataclasses
import json
from collections.abc import Iterator, Mapping

from fnllm.memory.probe import MemoryInfo, Reading

# The options whose values a plan settles.
FORMATS = "dtype", "quantization", "kv_cache_dtype"
IN_FORCE = *FORMATS, "page_size", "max_model_len", "max_num_seqs", "max_num_batched_tokens"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quotas:
    """The part of a plan that needs no model. A limit is in bytes, or dropped with a reason."""

    readings: MemoryInfo
    device_quota_bytes: int
    bound_by: str
    limits: Mapping[str, int]
    dropped: Mapping[str, str]
    host_quota_bytes: int
    host_bound_by: str
    host_limits: Mapping[str, int]
    host_dropped: Mapping[str, str]
    pinned_bytes: int  # The region that holds a GPU's tier.
    warnings: tuple[str, ...]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def __str__(self) -> str:
        warnings = [f"Warning: {x}" for x in self.warnings]
        return "\n\n".join([*self._sections(), *warnings])

    def _sections(self) -> Iterator[str]:
        readings = dataclasses.asdict(self.readings)
        sizes = {name: readable(x) for name, x in readings.items() if type(x) is int}
        yield _table("Readings", readings | sizes | {"local_ranks": readings["local_ranks"]})
        yield _limits("Device quota", self.bound_by, self.limits, self.dropped)
        yield _limits("Host quota", self.host_bound_by, self.host_limits, self.host_dropped)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryPlan(Quotas):
    """What an Engine allocates, and why. The fields are in docs/memory.md."""

    tensor_parallel_size: int  # Every size here is for one of so many devices.
    pipeline_parallel_size: int  # With several stages, it is the largest that any of them has.
    pipeline_stages: tuple[Mapping[str, int], ...]  # Each one's layers and bytes, if several.
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    page_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    speculative_budget: int  # 0 without speculation.
    units: int
    pages: tuple[int, ...]  # In each pool, at the start.
    host_pages: tuple[int, ...]  # Empty if there is no tier.
    transfer_buffer_bytes: int  # For pages on their way to or from the host tier,
    link_buffer_bytes: int  # and another worker.
    requests: Mapping[int, int]  # How many of each length the arena holds at once.
    device_bytes: Mapping[str, int]  # By use.
    host_bytes: Mapping[str, int]
    peak_bytes: int  # Expected of the host's memory, which on a CPU is the device's too.

    def _sections(self) -> Iterator[str]:
        yield from super()._sections()
        sizes = {name: getattr(self, name) for name in (*IN_FORCE, "speculative_budget", "units")}
        pools = {x: ", ".join(map(str, getattr(self, x))) or 0 for x in ("pages", "host_pages")}
        split = {x: getattr(self, x) for x in ("tensor_parallel_size", "pipeline_parallel_size")}
        yield _table("Engine", split | sizes | pools)
        if (devices := self.tensor_parallel_size * self.pipeline_parallel_size) > 1:
            most = ", at most" * bool(self.pipeline_stages)
            yield f"Every size here is for each of the {devices} devices{most}."
        if self.pipeline_stages:
            yield _table("Pipeline stages", dict(map(_stage_row, self.pipeline_stages)))
        for place, uses in ("device", self.device_bytes), ("host", self.host_bytes):
            title = f"On the {place}: {readable(sum(uses.values()))}"
            yield _table(title, {name: readable(size) for name, size in uses.items()})
        yield f"Expected peak of host memory: {readable(self.peak_bytes)}"
        yield _table(
            f"Requests that fit, of which {self.max_num_seqs} can run at once",
            {f"{length} tokens": count for length, count in self.requests.items()},
        )


def readable(size: Reading) -> str:
    if isinstance(size, str):
        return size
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.2f} {' KMGT'[power]}iB" if power else f"{size} B"


def _stage_row(stage: Mapping[str, int]) -> tuple[str, str]:
    first, last = stage["first_layer"], stage["first_layer"] + stage["layers"] - 1
    sizes = f"weights {readable(stage['weights'])}, arena {readable(stage['arena'])}"
    return f"layers {first} to {last}", sizes


def _limits(title: str, bound: str, limits: Mapping[str, int], dropped: Mapping[str, str]) -> str:
    rows = {name: readable(size) for name, size in limits.items()}
    reasons = {name: f"dropped: {why}" for name, why in dropped.items()}
    return _table(f"{title}: {rows[bound]}, bound by {bound}", rows | reasons)


def _table(title: str, rows: Mapping[str, object]) -> str:
    return "\n".join([title, *(f"  {name:<24}{value}" for name, value in rows.items())])
