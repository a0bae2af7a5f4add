"""The cost model: the work in a turn of the loop, and how long that takes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Int32, Int64

from fnllm.cache.layout import Layout
from fnllm.runtime.model_executables import burst_sizes, token_buckets
from fnllm.scheduler.config import SchedulerConfig
from fnllm.tools.simulate.model_profile import ModelProfile

Long = Int64[Array, ""]

COPY_BANDWIDTH = 50e9  # To and from the host tier.
# Through memory for each token, in multiples of a layer's width: norms, residuals, projections.
ACTIVATIONS = 32


class Accelerator(NamedTuple):
    flops: float  # Of dense bfloat16 products, each second.
    bandwidth: float  # Bytes each second.
    memory: float


DEVICES = {
    "h100": Accelerator(989e12, 3.35e12, 80 * 2**30),
    "h200": Accelerator(989e12, 4.8e12, 140 * 2**30),
}
DEFAULT_DEVICE = DEVICES["h100"]


class Costs(NamedTuple):
    """Seconds for each unit of work. docs/simulation.md has the formula."""

    turn: Any  # On the host,
    result: Any
    enrolment: Any
    arrival: Any
    plan: Any  # and on the device.
    weights: Any
    expert: Any
    token: Any
    activation: Any
    row: Any
    context: Any
    pair: Any
    copy: Any


class StepWork(NamedTuple):
    """A plan's. The counts from `rows` on are for each of its steps."""

    arrivals: Long
    copied: Long  # Pages to or from the host tier.
    steps: Long  # 0 if it computes nothing.
    rows: Long
    tokens: Long  # With the padding.
    routed: Long  # Those that bring new experts in.
    context: Long  # The cached tokens that are read, over all layers.
    pairs: Long  # Of queries and keys in prompts' chunks, over all layers.


def work_of(
    config: SchedulerConfig,
    sparsity: ArrayLike,
    tokens: Int32[Array, " rows"],
    position: Int32[Array, " rows"],
    steps: ArrayLike,
    arrivals: ArrayLike = 0,
    copied: ArrayLike = 0,
) -> StepWork:
    """From the columns of `Decisions`. It needs x64."""
    size, layout = tokens.astype(jnp.int64), config.layout
    rows, total = jnp.sum(size > 0), jnp.sum(size)
    depths, spans = (np.array(x[: layout.paged])[:, None] for x in (layout.depths, layout.spans))

    def padded(sizes: tuple[int, ...]) -> Long:
        return jnp.min(jnp.where(np.array(sizes) >= total, np.array(sizes), sizes[-1]))

    alone, in_burst = padded(token_buckets(config.budget)), padded(burst_sizes(config))
    counts = (
        *(arrivals, copied, jnp.where(rows > 0, steps, 0), rows),
        jnp.where(jnp.greater(steps, 1), in_burst, alone),
        jnp.minimum(total, sparsity),
        jnp.sum((size > 0) * depths * jnp.minimum(position + size, spans)),
        jnp.sum((size > 1) * size * depths * jnp.minimum(position + size // 2, spans)),
    )
    return StepWork(*(jnp.asarray(x, jnp.int64) for x in counts))


def on_host(costs: Costs, work: StepWork) -> Array:
    arrivals = costs.enrolment * (work.arrivals > 0) + costs.arrival * work.arrivals
    return costs.turn + costs.result * work.steps * work.rows + arrivals


def on_device(costs: Costs, work: StepWork) -> Array:
    products = jnp.maximum(costs.weights + costs.expert * work.routed, costs.token * work.tokens)
    attention = costs.context * work.context + costs.pair * work.pairs
    step = products + attention + costs.activation * work.tokens + costs.row * work.rows
    return costs.plan * (work.steps > 0) + step * work.steps + costs.copy * work.copied


def roofline(
    anatomy: ModelProfile,
    layout: Layout,
    dtype: DTypeLike,
    device: Accelerator,
    quantized: bool = False,
) -> Costs:
    """Every kernel at the device's peak, beside a host like the Engine's."""
    itemsize, model = np.dtype(dtype).itemsize, anatomy.model
    each, sheet = anatomy.weight_bytes(dtype, quantized), layout.sheet_bytes(dtype)
    head = anatomy.head * (itemsize if quantized and model.tied_head else each)
    state = layout.recurrent * layout.depths[-1] * sheet
    pair = anatomy.pair_flops / device.flops
    return Costs(
        turn=1e-3,
        result=5e-6,
        enrolment=1e-3,
        arrival=5e-4,
        plan=5e-5,
        weights=(anatomy.dense * each + head) / device.bandwidth,
        expert=anatomy.routed * each / device.bandwidth,
        token=2 * (anatomy.dense + anatomy.routed) / device.flops,
        activation=ACTIVATIONS * model.width * len(model.layers) * itemsize / device.bandwidth,
        # A row's logits and its recurrent state are each written and read.
        row=2 * (4 * model.vocab_size + state) / device.bandwidth,
        context=max(sheet / layout.page_size / device.bandwidth, pair),
        pair=pair,
        copy=np.mean(layout.depths).item() * sheet / COPY_BANDWIDTH,
    )
