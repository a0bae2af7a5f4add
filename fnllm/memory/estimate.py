"""Estimates of the memory that an engine needs besides its KV, from shapes alone."""

from typing import NamedTuple

import numpy as np

from fnllm.arrays import ceil_div
from fnllm.cache import index, keys, ranking
from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import Points
from fnllm.device.decode import HEAD_ROWS
from fnllm.models import forward, quantization
from fnllm.models.lora.lora_slots import slot_shapes
from fnllm.models.shapes import count, nbytes, weight_shapes
from fnllm.models.spec import Experts, LatentAttention, Layer, Model, Recurrent
from fnllm_kernels.attention.work import SLOTS

# What XLA's compiler and its executables keep resident, and what compiling the scheduler takes for
# a moment, before the arena exists. experiments/memory.py checks both.
COMPILATION_BYTES = 320 * 2**20
START_UP_BYTES = 800 * 2**20
WORD = 4
ROW_WORDS = 1024  # A row's lengths, flags and sampling rules.


class WorkloadShape(NamedTuple):
    """All that one device's memory depends on, with no default left open."""

    models: tuple[Model, ...]  # With the draft model, if there is one.
    layout: Layout
    points: Points
    dtype: np.dtype
    length: int
    slots: int
    budget: int
    draft_budget: int
    adapters: tuple[int, int] = (0, 0)  # Slots, and their rank.
    quantized: bool = False
    on_cpu: bool = False

    @property
    def rows(self) -> int:
        return rows_for(self.slots)

    @property
    def table_words(self) -> int:
        """Of one table with an entry for each page of each row."""
        return self.rows * (ceil_div(self.length, self.layout.page_size) + self.layout.recurrent)


def rows_for(slots: int) -> int:
    """The spare rows let a policy choose among those waiting."""
    return slots + max(4, slots // 4)


def weights(shape: WorkloadShape) -> int:
    return sum(model_bytes(model, shape.dtype, shape.quantized) for model in shape.models)


def model_bytes(model: Model, dtype: np.dtype, quantized: bool) -> int:
    return nbytes(quantization.shapes(weight_shapes(model, dtype), quantized))


def adapter_slots(shape: WorkloadShape) -> int:
    """With room for one more adapter, on its way in."""
    slots, rank = shape.adapters
    return slots and nbytes(slot_shapes(shape.models[0], slots + 1, rank, shape.dtype))


def state(shape: WorkloadShape) -> int:
    """The device's tokens, counts of those seen, page tables and RoPE tables."""
    rows = shape.rows * (shape.length + shape.models[0].padded_vocab + ROW_WORDS)
    ropes = shape.length * sum(
        2 * len(x.frequencies) for m in shape.models for x in forward.ropes(m)
    )
    return WORD * (rows + len(shape.layout.depths) * shape.table_words + ropes)


def scratch(shape: WorkloadShape) -> int:
    """An upper estimate for the largest step: activations, and logits to sample or to score."""
    model, budget = shape.models[0], shape.budget
    widest = 2 * max(_widest(x, model.width) for x in model.layers) + 8 * model.width
    latents = (x.mixer for x in model.layers if isinstance(x.mixer, LatentAttention))
    segments = max((SLOTS * x.heads * x.rank // 2 for x in latents), default=0)
    logits = max(6 * min(max(shape.slots, shape.draft_budget), budget), min(budget, HEAD_ROWS))
    encoding = shape.length if model.encoder else 0  # A source is never cut into chunks.
    words = logits * model.padded_vocab + 2 * max(budget, encoding) * widest + segments
    return WORD * (words + (_widened(model) if shape.quantized and shape.on_cpu else 0))


def scheduler(shape: WorkloadShape, pages: int) -> int:
    """The scheduler's state, with so many pages in all the pools of both tiers."""
    pools = len(shape.layout.depths)
    rows = shape.rows * (shape.length + ROW_WORDS) + (keys.WORDS + pools) * shape.table_words
    least = pools * (index.MIN_HINTS + 2 * ranking.LONGEST_QUEUE)
    return WORD * (rows + least) + pages * page_upkeep(shape.layout.page_size)


def page_upkeep(page_size: int) -> int:
    """A page's keys, tokens and counters, and twice its share of the two hash tables."""
    return WORD * (2 * keys.WORDS + page_size + 8 + 2 * (index.WAYS + page_size))


def _widest(layer: Layer, width: int) -> int:
    """Half the elements that a token has in the larger of a layer's two blocks."""
    mixer, mlp, mixing = layer.mixer, layer.feed_forward, 0
    if isinstance(mixer, Recurrent):
        mixing = mixer.columns
    elif isinstance(mixer, LatentAttention):
        mixing = mixer.heads * (mixer.rank + mixer.rotary_dim) // 2
    if isinstance(mlp, Experts):
        return max(mixing, mlp.routing.chosen * (width + mlp.width) // 2)
    return max(mixing, mlp.width)


def _widened(model: Model) -> int:
    """A bound on the FP8 weights that the portable kernels widen at once: a layer, or the head."""
    shapes = weight_shapes(model, np.float32)
    dense = (count(x) - count(x.get("experts")) for x in shapes["layers"])
    return max(*dense, count(shapes.get("head")))
