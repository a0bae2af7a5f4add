"""A trace's `run` table: one row about the whole run, with JSON for what is nested."""

import dataclasses
import datetime
import json
import platform
from collections.abc import Mapping
from typing import Any

import jax
import pyarrow as pa

from fnllm.cache.eviction import EVICTIONS, Eviction
from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import SnapshotPoints
from fnllm.config.options import EngineOptions
from fnllm.device.drafters import MTP
from fnllm.device.state import Drafter
from fnllm.memory.memory_plan import MemoryPlan
from fnllm.models.hooks import Hook
from fnllm.scheduler.config import SchedulerConfig, TransferLimits
from fnllm.scheduler.policies import POLICIES, Policy
from fnllm.tracing import trace_format
from fnllm.validation import JsonObject, one_of
from fnllm.version import VERSION

CUSTOM = "custom"  # A user's policy, eviction or hook. Its code is never in a trace.
SIMULATED = "a simulated device"  # The `device` of the simulator's traces.
_PLUGINS: dict[str, Mapping[str, object]] = {"policy": POLICIES, "eviction": EVICTIONS}
_STORED_AS = {"max_num_seqs": "slots", "token_budget": "budget"}  # Fields of `SchedulerConfig`.
_NESTED = "versions", "options", "sizing", "scheduler"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Header:
    format: int = trace_format.VERSION
    started: datetime.datetime
    parts: int | None = None  # Known once the trace is closed.
    model: str
    device: str
    kernels: str
    overlap: bool
    versions: Mapping[str, str]
    options: Mapping[str, Any]  # As they were given. The others are None.
    sizing: Mapping[str, Any]
    scheduler: Mapping[str, Any]

    def to_table(self) -> pa.Table:
        row = {k: json.dumps(v) if k in _NESTED else v for k, v in vars(self).items()}
        return pa.Table.from_pylist([row], trace_format.RUN_SCHEMA)

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Header":
        nested = {name: dict(json.loads(row[name])) for name in _NESTED}
        return cls(**{**row, **nested})  # type: ignore[arg-type]

    @property
    def custom(self) -> list[str]:
        """Which of "policy" and "eviction" were the user's own."""
        return [name for name in _PLUGINS if self.scheduler[name] == CUSTOM]

    def config(self) -> SchedulerConfig:
        """With the default policy and eviction in place of custom ones."""
        fields = _tuples(self.scheduler)
        for name, stored in _STORED_AS.items():
            fields[name] = fields.pop(stored)
        fields |= {
            "layout": Layout(**_tuples(fields["layout"])),
            "points": SnapshotPoints(**_tuples(fields["points"])),
            "gates": fields["gates"] and TransferLimits(**fields["gates"]),
        }
        for name, built_in in _PLUGINS.items():
            known = {**built_in, CUSTOM: getattr(SchedulerConfig, name)}
            fields[name] = known[one_of(*known)(f"its {name}", fields[name])]
        return SchedulerConfig(**fields)


def describe(
    model: object,
    options: EngineOptions,
    sizing: MemoryPlan,
    config: SchedulerConfig,
    kernels: str,
    overlap: bool,
    arguments: JsonObject,
) -> Header:
    """`arguments` are those of the Engine's that are no options."""
    given_options = to_json(options.given()) | arguments
    return Header(
        started=datetime.datetime.now(datetime.UTC),
        model=trace_format.text(model),
        device=jax.devices()[0].device_kind,
        kernels=kernels,
        overlap=overlap,
        versions=versions(),
        options=dict.fromkeys(vars(options)) | given_options,
        sizing=dataclasses.asdict(sizing),
        scheduler={_STORED_AS.get(name, name): x for name, x in to_json(config).items()},
    )


def versions() -> dict[str, str]:
    return {"fnllm": VERSION, "jax": jax.__version__, "python": platform.python_version()}


def to_json(value: object) -> Any:
    if isinstance(value, Policy | Eviction):
        return next((k for k, x in (POLICIES | EVICTIONS).items() if x == value), CUSTOM)
    if isinstance(value, Drafter):
        return "mtp" if value == MTP else CUSTOM
    if isinstance(value, Hook) or callable(value):
        return CUSTOM
    if isinstance(value, TransferLimits):
        return value._asdict()
    fields = vars(value) if dataclasses.is_dataclass(value) else value
    return {k: to_json(x) for k, x in fields.items()} if isinstance(fields, Mapping) else value


def _tuples(fields: Mapping[str, Any]) -> JsonObject:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
