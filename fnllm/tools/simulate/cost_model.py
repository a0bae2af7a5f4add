"""The cost model: the work in a step, how long that takes, and when the next can begin.

Simulated times are whole nanoseconds, and costs whole femtoseconds, so a jump and its steps sum
alike.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Int32, Int64

from fnllm.cache.layout import Layout
from fnllm.errors import InputError
from fnllm.models.checkpoint import hub, loader
from fnllm.models.spec import Model
from fnllm.models.weight_formats import AS_STORED, WeightFormat
from fnllm.models.weights import in_floats, nbytes, num_parameters, stored_formats, weight_shapes
from fnllm.runtime.model_executables import burst_buckets, token_buckets
from fnllm.scheduler.config import SchedulerConfig
from fnllm_kernels import Encoding

Seconds = Any  # An array inside the simulator's programs.
Long = Int64[Array, ""]

SECOND, MILLISECOND = 10**9, 10**6
FEMTOSECONDS = 10**6  # In a nanosecond.
NEVER = 2**62
COPY_BANDWIDTH = 50e9  # To and from the host tier.
# Through memory for each token, in multiples of a layer's width: norms, residuals, projections.
ACTIVATIONS = 32


class ModelProfile(NamedTuple):
    """What the simulator needs of a model, from its config alone. Weights are in parameters."""

    model: Model
    stored: int
    dense: int  # Those that every token is multiplied by, the head's left out.
    head: int
    pair_flops: int  # For a query and a key in one layer, over all the heads.
    routed: int = 0  # Those of the experts that one token is sent to.
    sparsity: int = 1  # The tokens that it takes to reach every expert.
    published_in_fp8: bool = False

    def weight_bytes(self, dtype: DTypeLike, format: WeightFormat | None) -> float:
        """Of one weight of a matrix."""
        if format:
            return format.bytes_per_weight
        if self.published_in_fp8:
            return 1
        if not self.model.stored_formats:
            return np.dtype(dtype).itemsize
        layers = weight_shapes(self.model, dtype)["layers"]
        return nbytes(layers) / num_parameters(layers)

    def with_option(self, quantization: str | None) -> "ModelProfile":
        if quantization == AS_STORED:
            return self
        return self._replace(model=in_floats(self.model), published_in_fp8=False)

    def held_bytes(self, dtype: DTypeLike, format: WeightFormat | None) -> int:
        """As an Engine plans them, but an FP8 checkpoint takes just a byte for each weight."""
        if self.published_in_fp8 and not format:
            return self.stored
        return nbytes(weight_shapes(self.model, dtype, format))


def read_profile(name: hub.ModelName) -> ModelProfile:
    model = loader.read_model(hub.find(name), AS_STORED)
    if model.encoder:
        raise InputError("an encoder-decoder model cannot be simulated")
    shapes, costs = weight_shapes(model, "float32"), model.costs
    in_experts = sum(x.expert_parameters for x in costs)
    encodings = {x.encoding for x in jax.tree.leaves(stored_formats(model))}
    return ModelProfile(
        model,
        stored=num_parameters(shapes),
        dense=num_parameters(shapes["layers"]) - in_experts,
        head=model.padded_vocab * model.width,
        pair_flops=max(x.flops_per_key for x in costs),
        routed=in_experts - sum(x.idle_parameters for x in costs),
        sparsity=max(x.tokens_for_all_experts for x in costs),
        published_in_fp8=encodings == {Encoding.E4M3},
    )


class Accelerator(NamedTuple):
    flops: float  # Of dense bfloat16 products, each second.
    bandwidth: float  # Bytes each second.
    memory: float


DEVICES = {
    "h100": Accelerator(989e12, 3.35e12, 80 * 2**30),
    "h200": Accelerator(989e12, 4.8e12, 140 * 2**30),
}


class Costs(NamedTuple):
    """Seconds for each unit of work. docs/simulation.md has the formula."""

    turn: Seconds  # On the host,
    result: Seconds
    enrolment: Seconds
    arrival: Seconds
    plan: Seconds  # and on the device.
    weights: Seconds
    expert: Seconds
    token: Seconds
    activation: Seconds
    row: Seconds
    context: Seconds
    pair: Seconds
    copy: Seconds


class StepWork(NamedTuple):
    """The work in a plan. The counts from `rows` on are for each step of its burst."""

    arrivals: Long
    copied: Long  # Pages to or from the host tier.
    burst: Long  # The steps on the device. 0 if the plan computes nothing.
    rows: Long
    tokens: Long  # With the padding.
    routed: Long  # The tokens that bring new experts in.
    context: Long  # The cached tokens that are read, over all layers.
    pairs: Long  # Of queries and keys in prompts' chunks, over all layers.


class Timeline(NamedTuple):
    now: Long  # When the next step can begin.
    stages: tuple[Long, ...]  # When each pipeline stage is free.
    in_flight: tuple[Long, ...]  # When each plan in flight is done, oldest first.


def work_of(
    config: SchedulerConfig,
    sparsity: ArrayLike,
    tokens: Int32[Array, " rows"],
    position: Int32[Array, " rows"],
    burst: ArrayLike,
    arrivals: ArrayLike = 0,
    copied: ArrayLike = 0,
) -> StepWork:
    """From the columns of `Decisions`. It needs x64."""
    size, layout = tokens.astype(jnp.int64), config.layout
    rows, total = jnp.sum(size > 0), jnp.sum(size)
    depths, spans = (np.array(x[: layout.paged])[:, None] for x in (layout.depths, layout.spans))

    def padded(sizes: tuple[int, ...]) -> Long:
        return jnp.min(jnp.where(np.array(sizes) >= total, np.array(sizes), sizes[-1]))

    alone, in_burst = padded(token_buckets(config.token_budget)), padded(burst_buckets(config))
    counts = (
        *(arrivals, copied, jnp.where(rows > 0, burst, 0), rows),
        jnp.where(jnp.greater(burst, 1), in_burst, alone),
        jnp.minimum(total, sparsity),
        jnp.sum((size > 0) * depths * jnp.minimum(position + size, spans)),
        jnp.sum((size > 1) * size * depths * jnp.minimum(position + size // 2, spans)),
    )
    return StepWork(*(jnp.asarray(x, jnp.int64) for x in counts))


def on_host(costs: Costs, work: StepWork) -> Array:
    arrivals = costs.enrolment * (work.arrivals > 0) + costs.arrival * work.arrivals
    return costs.turn + costs.result * work.burst * work.rows + arrivals


def on_device(costs: Costs, work: StepWork) -> Array:
    products = jnp.maximum(costs.weights + costs.expert * work.routed, costs.token * work.tokens)
    attention = costs.context * work.context + costs.pair * work.pairs
    step = products + attention + costs.activation * work.tokens + costs.row * work.rows
    return costs.plan * (work.burst > 0) + step * work.burst + costs.copy * work.copied


def add_step(timeline: Timeline, costs: Costs, work: StepWork) -> Timeline:
    """The host launches a plan and waits for the oldest in flight."""
    launched = timeline.now + jnp.maximum(on_host(costs, work) // FEMTOSECONDS, 1)
    share = on_device(costs, work) // (FEMTOSECONDS * len(timeline.stages))
    ends = [launched]
    for free in timeline.stages:
        ends.append(jnp.maximum(ends[-1], free) + share)
    oldest, *in_flight = *timeline.in_flight, ends[-1]
    return Timeline(jnp.maximum(launched, oldest), tuple(ends[1:]), tuple(in_flight))


def roofline(
    profile: ModelProfile,
    layout: Layout,
    dtype: DTypeLike,
    device: Accelerator,
    format: WeightFormat | None,
) -> Costs:
    """Every kernel at the device's peak, beside a host like the Engine's."""
    itemsize, model = np.dtype(dtype).itemsize, profile.model
    per_weight, sheet = profile.weight_bytes(dtype, format), layout.sheet_bytes(dtype)
    head = profile.head * (itemsize if format and model.tied_head else per_weight)
    state = layout.recurrent * layout.depths[-1] * sheet
    pair = profile.pair_flops / device.flops
    return Costs(
        turn=1e-3,
        result=5e-6,
        enrolment=1e-3,
        arrival=5e-4,
        plan=5e-5,
        weights=(profile.dense * per_weight + head) / device.bandwidth,
        expert=profile.routed * per_weight / device.bandwidth,
        token=2 * (profile.dense + profile.routed) / device.flops,
        activation=ACTIVATIONS * model.width * len(model.layers) * itemsize / device.bandwidth,
        # A row's logits and its recurrent state are each written and read.
        row=2 * (4 * model.vocab_size + state) / device.bandwidth,
        context=max(sheet / layout.page_size / device.bandwidth, pair),
        pair=pair,
        copy=np.mean(layout.depths).item() * sheet / COPY_BANDWIDTH,
    )
