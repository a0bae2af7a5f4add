"""Fits the cost model to the times in a trace."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float64, Int64

from fnllm.errors import InputError
from fnllm.tools.simulate.cost_model import Costs, StepWork, on_device, on_host, work_of
from fnllm.tracing.reader import Trace

MOST_TURNS = 50_000  # The first so many are read.
SPAN = 4  # Turns are timed in runs of this many, as one that is late leaves the next less to wait.
FEWEST_SPANS = 4
ITERATIONS = 2000
OUTLIER = 0.1  # Beyond this relative error a span counts less: it may have waited for a compiler.
PRIOR = 1e-5  # Keeps a cost that the run does not exercise at its share of the roofline.

Spans = Int64[np.ndarray, "spans SPAN"]


def fit(trace: Trace, sparsity: int, start: Costs) -> tuple[Costs, float]:
    """Returns the costs, and the median relative error that they leave in a span of turns."""
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        with trace.blaming():
            work, seconds, busy = _read(trace, sparsity)
        timed = np.flatnonzero(busy & (seconds > 0))
        spans = timed[: len(timed) // SPAN * SPAN].reshape(-1, SPAN)
        if len(spans) < FEWEST_SPANS:
            least = SPAN * FEWEST_SPANS
            raise InputError(f"{trace.folder} has {len(timed)} busy steps, and a fit needs {least}")
        costs, errors = _descend(start, work, seconds, spans, trace.header.overlap)
        return Costs(*costs.tolist()), float(np.median(np.abs(np.expm1(errors))))


@functools.partial(jax.jit, static_argnames="overlap")
def _descend(
    start: Costs, work: StepWork, seconds: Float64[Array, " turns"], spans: Spans, overlap: bool
) -> tuple[Float64[Array, " costs"], Float64[Array, " spans"]]:
    import optax

    def costs_of(logs: Array) -> Array:
        """The last of `logs` scales all the device's costs, which a CPU's trace needs."""
        is_device = np.arange(len(start)) >= Costs._fields.index("plan")
        return jnp.array(start) * jnp.exp(logs[:-1] + is_device * logs[-1])

    def errors(logs: Array) -> Array:
        costs = Costs(*costs_of(logs))
        host, device = on_host(costs, work), on_device(costs, work)
        # With overlap a turn launches its own plan, and waits for the one before.
        turns = jnp.maximum(host, jnp.append(0, device[:-1])) if overlap else host + device
        return jnp.log(turns[spans].sum(axis=1) / seconds[spans].sum(axis=1))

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
    found = lax.map(descend, jnp.zeros((len(slower), len(start) + 1)).at[:, -1].set(slower))
    best = found[jnp.argmin(lax.map(loss, found))]
    return costs_of(best), errors(best)


def _read(
    trace: Trace, sparsity: int
) -> tuple[StepWork, Float64[np.ndarray, " turns"], np.ndarray]:
    """Each turn's work and seconds, and whether the engine was kept busy all through it."""
    steps = trace.whole("steps", ["time", "steps", "stored"])[: MOST_TURNS + 1].to_pydict()
    turns = len(steps["time"])
    tokens, position, restored = np.zeros((3, turns, trace.config.rows), np.int32)
    columns = "step", "row", "tokens", "position", "restored"
    parts = (trace.arrays("decisions", part, columns) for part in trace.parts)
    for x in itertools.takewhile(lambda x: not (x["step"][:1] >= turns).any(), parts):
        step, row, *values = (x[name][x["step"] < turns] for name in columns)
        tokens[step, row], position[step, row], restored[step, row] = values

    def per_step(step: np.ndarray) -> np.ndarray:
        return np.bincount(np.minimum(step, turns), minlength=turns + 1)[:turns]

    events = trace.whole("events", ["step", "event"])
    seated = per_step(events["step"].to_numpy()[events["event"].to_numpy() == "seated"])
    seated = np.append(seated[1:], 0)  # A step's time is noted once its requests have rows.
    came, left = (
        per_step(trace.whole(x, ["step"])["step"].to_numpy()).cumsum()
        for x in ("requests", "outcomes")
    )
    copied = np.array([sum(x) for x in steps["stored"]], int) + restored.sum(axis=1)
    each = jax.jit(jax.vmap(functools.partial(work_of, trace.config, sparsity)))
    work = each(tokens, position, np.array(steps["steps"], int), seated, copied)
    computes = tokens.sum(axis=1) > 0
    computes[1:] |= trace.header.overlap & computes[:-1]
    return work, np.diff(steps["time"]), computes[:-1] & (came[:-1] > left[1:])
