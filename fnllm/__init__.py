"""An exact, explained and fast LLM inference engine in JAX.

The public API is the names below and those in `fnllm.step.__all__`.
"""

from fnllm import step
from fnllm.analysis.compare import compare
from fnllm.analysis.comparison import Comparison
from fnllm.analysis.replays.findings import Replay
from fnllm.analysis.replays.replay import assert_replays, replay
from fnllm.analysis.report import Report
from fnllm.analysis.simulation.simulate import simulate
from fnllm.analysis.workloads.real import run_workload
from fnllm.analysis.workloads.results import Results
from fnllm.cache.eviction import Eviction, lru
from fnllm.engine.engine import Engine
from fnllm.engine.explanation import Explanation
from fnllm.engine.outputs import Completion, Decision, Update
from fnllm.engine.traces.stories import explain
from fnllm.engine.verdicts import ShadowReport
from fnllm.engine.workers.prefill import PrefillWorker
from fnllm.errors import InputError
from fnllm.models.checkpoint import load
from fnllm.models.lora import init_adapter, load_adapter
from fnllm.models.saving import save, save_adapter
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.policies import Policy, guaranteed_no_evict, max_utilization, static_batch
from fnllm.training.logprobs import logprobs
from fnllm.training.rollout import Rollout, rollout

__all__ = [
    "Comparison",
    "Completion",
    "Decision",
    "Engine",
    "Eviction",
    "Explanation",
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
    "compare",
    "explain",
    "guaranteed_no_evict",
    "init_adapter",
    "load",
    "load_adapter",
    "logprobs",
    "lru",
    "max_utilization",
    "replay",
    "rollout",
    "run_workload",
    "save",
    "save_adapter",
    "simulate",
    "static_batch",
    "step",
]
