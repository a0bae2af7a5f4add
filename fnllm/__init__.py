"""An exact, explained and fast LLM inference engine in JAX.

The public API is the names below, and those in the `__all__` of `fnllm.step`, `fnllm.layers` and
each module in `fnllm.integrations`.
"""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from fnllm.version import VERSION

if TYPE_CHECKING:
    from fnllm import layers, step
    from fnllm.cache.eviction import Eviction, lru
    from fnllm.device.state import Drafter
    from fnllm.disagg.prefill_worker import PrefillWorker
    from fnllm.engine.async_engine import AsyncEngine
    from fnllm.engine.engine import Engine
    from fnllm.engine.followers import follow
    from fnllm.errors import EngineDeadError, InputError
    from fnllm.models.checkpoint.loader import load
    from fnllm.models.checkpoint.saving import save, save_adapter
    from fnllm.models.hooks import Hook
    from fnllm.models.lora.lora_params import init_adapter, load_adapter
    from fnllm.models.registry import Family, register_family
    from fnllm.outputs import Completion, Decision, Update
    from fnllm.requests.explanation import Explanation
    from fnllm.runtime.shadow_runner import ShadowReport
    from fnllm.sampling.params import SamplingParams
    from fnllm.scheduler.policies import Policy, guaranteed_no_evict, max_utilization, static_batch
    from fnllm.tools.compare.comparison import Comparison, Report, compare
    from fnllm.tools.replay.api import assert_replays, replay
    from fnllm.tools.replay.results import Replay
    from fnllm.tools.simulate.api import simulate
    from fnllm.tools.workloads.results import Results
    from fnllm.tools.workloads.run_on_engine import run_workload
    from fnllm.tracing.explain import explain
    from fnllm.training.logprobs import fused_loss, logprobs
    from fnllm.training.pooling import classify, embed
    from fnllm.training.rollout import Rollout, rollout
else:

    def __getattr__(name: str) -> object:
        """Runs one of the imports above when its name is first used, since JAX takes a second."""
        if name not in __all__:
            raise AttributeError(f"module 'fnllm' has no attribute {name!r}")
        nodes = ast.walk(ast.parse(Path(__file__).read_bytes()))
        homes = {x.name: y.module for y in nodes if isinstance(y, ast.ImportFrom) for x in y.names}
        if homes[name] == __name__:
            return importlib.import_module(f"{__name__}.{name}")
        return globals().setdefault(name, getattr(importlib.import_module(homes[name]), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = VERSION

__all__ = [
    "AsyncEngine",
    "Comparison",
    "Completion",
    "Decision",
    "Drafter",
    "Engine",
    "EngineDeadError",
    "Eviction",
    "Explanation",
    "Family",
    "Hook",
    "InputError",
    "Policy",
    "PrefillWorker",
    "Replay",
    "Report",
    "Results",
    "Rollout",
    "SamplingParams",
    "ShadowReport",
    "Update",
    "assert_replays",
    "classify",
    "compare",
    "embed",
    "explain",
    "follow",
    "fused_loss",
    "guaranteed_no_evict",
    "init_adapter",
    "layers",
    "load",
    "load_adapter",
    "logprobs",
    "lru",
    "max_utilization",
    "register_family",
    "replay",
    "rollout",
    "run_workload",
    "save",
    "save_adapter",
    "simulate",
    "static_batch",
    "step",
]
