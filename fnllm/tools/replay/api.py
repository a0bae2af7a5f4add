"""`replay`, and `assert_replays` for a test."""

import dataclasses
from typing import Any

import jax

from fnllm.config import options
from fnllm.config.options import SHADOW
from fnllm.core import startup
from fnllm.errors import InputError, error_context
from fnllm.models.checkpoint import hub
from fnllm.runtime import compile_cache, scheduler_overrides
from fnllm.runtime.aot import compile_all
from fnllm.runtime.scheduler_runner import SchedulerRunner
from fnllm.runtime.shadow_runner import ShadowReport
from fnllm.tools.replay import model_replay
from fnllm.tools.replay.results import Replay
from fnllm.tools.replay.scheduler_replay import Replayer
from fnllm.tracing import header
from fnllm.tracing.reader import Folder, Trace
from fnllm.validation import boolean

CHANGEABLE = *options.CHANGEABLE, "eviction"
QUICK_STEPS = 10_000  # Fewer take less time to run unoptimised than to optimise.


def replay(
    trace: Folder, *, with_model: bool = False, model: hub.ModelName | None = None, **given: object
) -> Replay:
    """Runs the scheduler on a trace's events and tokens, up to the first decision that differs.

    Args:
      trace: The folder that an Engine's `trace` option named.
      with_model: Also computes the tokens and logprobs again.
      model: Where that model is now, if it has moved.
      **given: The Engine's `shadow` options, and scheduling options that replace the recorded ones.
    """
    if not boolean("with_model", with_model) and model is not None:
        raise InputError("model has no effect without with_model")
    given = {name: x for name, x in given.items() if x is not None}
    shadow = options.parse({name: given.pop(name) for name in SHADOW if name in given})
    changed, opened = options.check_changes("replay", given, CHANGEABLE), Trace(trace)
    if with_model and opened.header.device == header.SIMULATED:
        raise InputError("the trace is of a simulation, so with_model has no tokens to check")
    for name in opened.header.custom:
        if name not in changed:
            how = f"give it as {name}=, or --{name} module:name"
            raise InputError(f"the run had a custom {name}, which a trace cannot hold; {how}")
    startup.check_devices()
    compile_cache.enable()
    # Of the recorded options, only those of the transfer gate are not in the recorded config.
    stored = {x: opened.header.options.get(x) for x in options.RECEIVING}
    recorded = shadow.model_copy(update={name: x for name, x in stored.items() if x is not None})
    config = scheduler_overrides.with_overrides(opened.config, recorded, changed)
    shadow_config = scheduler_overrides.shadow_config(config, recorded.model_copy(update=changed))
    quick = len(opened.whole("steps", ["step"])) < QUICK_STEPS
    with error_context(f"cannot build a scheduler for the trace in {trace}"):
        scheduler = SchedulerRunner(config, shadow_config, quick=quick)
        compile_all(scheduler.needed_at_start)
        scheduler.start()
    # Nothing tells whether a custom policy is the one that was recorded.
    is_same = config == opened.config and not opened.header.custom
    replayer = Replayer(opened, scheduler, compare_explanations=is_same)
    difference = replayer.run()
    result = Replay(steps=replayer.steps, decisions=replayer.decisions, difference=difference)
    if result.ok and scheduler.shadow:
        ends = opened.whole("outcomes", ["outcome"])["outcome"].to_pylist()
        missing = len(opened.whole("requests", ["request"])) - len(ends)
        rank = scheduler.shadow.report(0, ends.count("error"), missing)
        result = dataclasses.replace(result, shadow=ShadowReport((rank,)))
    if result.ok and with_model:
        equal, difference = model_replay.check(opened, model)
        result = dataclasses.replace(result, tokens=equal, difference=difference)
    notes = _notes(opened.header, with_model)
    if with_model and (later := len(model_replay.updated_requests(opened))):
        notes += (f"Requests whose tokens on updated weights were not computed again: {later}.",)
    return dataclasses.replace(result, closed=opened.header.parts is not None, notes=notes)


def assert_replays(trace: Folder, **given: Any) -> Replay:
    """Takes the arguments of `replay`, and fails a test with the first difference."""
    __tracebackhide__ = True
    result = replay(trace, **given)
    if not result.ok:
        raise AssertionError(str(result))
    if not result.steps:
        raise AssertionError(f"the trace in {trace} has no steps to check")
    return result


def _notes(recorded: header.Header, with_model: bool) -> tuple[str, ...]:
    pairs = {name: (recorded.versions.get(name), x) for name, x in header.versions().items()}
    if with_model:
        pairs["device"] = recorded.device, jax.devices()[0].device_kind
    return tuple(
        f"The trace is from {k} {a}, and this is {b}." for k, (a, b) in pairs.items() if a != b
    )
