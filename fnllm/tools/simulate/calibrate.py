"""Fits the cost model to the times in a trace."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float64, Int64

from fnllm.errors import InputError
from fnllm.models import weight_formats
from fnllm.models.kv_layout import arrange
from fnllm.models.weights import nbytes, weight_shapes
from fnllm.tools.simulate import cost_model
from fnllm.tools.simulate.cost_model import (
    Costs,
    ModelProfile,
    StepWork,
    on_device,
    on_host,
    work_of,
)
from fnllm.tracing.reader import Trace

MOST_STEPS = 50_000  # The first so many are read.
SPAN = 4  # Steps are timed in runs of this many, as a late step leaves the next less to wait.
FEWEST_SPANS = 4
ITERATIONS = 2000
OUTLIER = 0.1  # Beyond this relative error a span counts less: it may have waited for a compiler.
PRIOR = 1e-5  # Keeps a cost that the run does not exercise at its share of the roofline.

Spans = Int64[np.ndarray, "spans SPAN"]


def fit(trace: Trace, profile: ModelProfile) -> tuple[Costs, float]:
    """Returns the costs, and the median relative error that they leave in a span of steps."""
    start = _roofline(trace, profile)
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        with trace.blaming():
            work, seconds, busy = _read(trace, profile.sparsity)
        timed = np.flatnonzero(busy & (seconds > 0))
        spans = timed[: len(timed) // SPAN * SPAN].reshape(-1, SPAN)
        if len(spans) < FEWEST_SPANS:
            least = SPAN * FEWEST_SPANS
            raise InputError(f"{trace.folder} has {len(timed)} busy steps, and a fit needs {least}")
        costs, errors = _descend(start, work, seconds, spans, trace.header.overlap)
        return Costs(*costs.tolist()), float(np.median(np.abs(np.expm1(errors))))


def _roofline(trace: Trace, profile: ModelProfile) -> Costs:
    """The costs that a fit starts from, if the trace is one that can be fitted."""
    config, sizing = trace.config, trace.header.sizing
    if config.drafts:
        raise InputError("the run had speculative_tokens, which cannot be simulated")
    for name in "tensor_parallel_size", "pipeline_parallel_size":
        if sizing.get(name, 1) > 1:
            raise InputError(f"the run had a {name} above 1, which cannot be fitted")
    dtype, format = sizing["dtype"], weight_formats.named(sizing["quantization"])
    profile = profile.with_option(sizing["quantization"])
    weights = nbytes(weight_shapes(profile.model, dtype, format))
    layout, _ = arrange([profile.model], config.page_size, dtype, fp8=config.layout.fp8)
    if (layout, weights) != (config.layout, sizing["device_bytes"]["weights"]):
        raise InputError(f"the trace is of {trace.header.model}, which is another model")
    return cost_model.roofline(profile, layout, dtype, cost_model.DEVICES["h100"], format)


@functools.partial(jax.jit, static_argnames="overlap")
def _descend(
    start: Costs, work: StepWork, seconds: Float64[Array, " steps"], spans: Spans, overlap: bool
) -> tuple[Float64[Array, " costs"], Float64[Array, " spans"]]:
    import optax

    def costs_of(logs: Array) -> Array:
        """The last of `logs` scales all the device's costs, which a CPU's trace needs."""
        is_device = np.arange(len(start)) >= Costs._fields.index("plan")
        return jnp.array(start) * jnp.exp(logs[:-1] + is_device * logs[-1])

    def errors(logs: Array) -> Array:
        costs = Costs(*costs_of(logs))
        host, device = on_host(costs, work), on_device(costs, work)
        # With overlap a step launches its own plan, and waits for the plan before.
        predicted = jnp.maximum(host, jnp.append(0, device[:-1])) if overlap else host + device
        return jnp.log(predicted[spans].sum(axis=1) / seconds[spans].sum(axis=1))

    def loss(logs: Array) -> Array:
        return optax.huber_loss(errors(logs), delta=OUTLIER).mean() + PRIOR * logs[:-1] @ logs[:-1]

    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, ITERATIONS))

    def descend(logs: Array) -> Array:
        def step(_: Array, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
            updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1])
            return carry[0] + updates, state

        return lax.fori_loop(0, ITERATIONS, step, (logs, optimiser.init(logs)))[0]

    # A device that starts out hidden behind the host has no gradient, so it starts slower too.
    slower = jnp.log(jnp.array([1.0, 10.0, 1000.0]))
    fits = lax.map(descend, jnp.zeros((len(slower), len(start) + 1)).at[:, -1].set(slower))
    best = fits[jnp.argmin(lax.map(loss, fits))]
    return costs_of(best), errors(best)


def _read(
    trace: Trace, sparsity: int
) -> tuple[StepWork, Float64[np.ndarray, " steps"], np.ndarray]:
    """Each step's work and seconds, and whether the engine was kept busy all through it."""
    steps = trace.whole("steps", ["time", "steps", "stored"])[: MOST_STEPS + 1].to_pydict()
    length = len(steps["time"])
    tokens, position, restored = np.zeros((3, length, trace.config.rows), np.int32)
    columns = "step", "row", "tokens", "position", "restored"
    parts = (trace.arrays("decisions", part, columns) for part in trace.parts)
    for part in itertools.takewhile(lambda x: not (x["step"][:1] >= length).any(), parts):
        step, row, *values = (part[name][part["step"] < length] for name in columns)
        tokens[step, row], position[step, row], restored[step, row] = values

    def per_step(step: np.ndarray) -> np.ndarray:
        return np.bincount(np.minimum(step, length), minlength=length + 1)[:length]

    events = trace.whole("events", ["step", "event"])
    arrivals = per_step(events["step"].to_numpy()[events["event"].to_numpy() == "seated"])
    arrivals = np.append(arrivals[1:], 0)  # A step's time is noted once its requests have rows.
    came, left = (
        per_step(trace.whole(x, ["step"])["step"].to_numpy()).cumsum()
        for x in ("requests", "outcomes")
    )
    copied = np.array([sum(x) for x in steps["stored"]], int) + restored.sum(axis=1)
    work_of_each = jax.jit(jax.vmap(functools.partial(work_of, trace.config, sparsity)))
    work = work_of_each(tokens, position, np.array(steps["steps"], int), arrivals, copied)
    computes = tokens.sum(axis=1) > 0
    computes[1:] |= trace.header.overlap & computes[:-1]
    return work, np.diff(steps["time"]), computes[:-1] & (came[:-1] > left[1:])
