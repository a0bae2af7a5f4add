"""Estimates of the memory that an engine needs besides its KV, and of what its KV holds."""

import bisect
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fnllm.arrays import ceil_div
from fnllm.cache import eviction, prefix_hash, prefix_index
from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import SnapshotPoints
from fnllm.device.sampling import HEAD_ROWS
from fnllm.device.user_functions import UserCode
from fnllm.models import transformer
from fnllm.models.kv_layout import ModelLayout
from fnllm.models.lora.lora_slots import slot_shapes
from fnllm.models.mtp import MtpHead
from fnllm.models.spec import Model
from fnllm.models.weight_formats import WeightFormat
from fnllm.models.weights import nbytes, num_parameters, weight_shapes
from fnllm_kernels.attention.xla import MOST_BYTES
from fnllm_kernels.fixed_shape import TILE
from fnllm_kernels.matmul.xla import GROUPED_PARTS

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
    model_layouts: tuple[ModelLayout, ...]
    points: SnapshotPoints
    dtype: np.dtype
    length: int
    max_num_seqs: int
    token_budget: int
    draft_budget: int
    adapters: tuple[int, int] = (0, 0)  # Slots, and their rank.
    weight_format: WeightFormat | None = None
    on_cpu: bool = False
    history: int = 0  # The samples that are kept for drafts.
    xla_kernels: bool = False
    user: UserCode = UserCode()
    # A pipeline's stages. Each size is then that of the stage for which it is largest.
    slices: tuple[tuple[Model, Layout], ...] = ()

    @property
    def share(self) -> Fraction:
        """Of a unit of the whole model, the most that one stage's arena takes."""
        whole = self.layout.unit_sheets
        return Fraction(max((x.unit_sheets for _, x in self.slices), default=whole), whole)

    @property
    def unit_bytes(self) -> int:
        return int(self.share * self.layout.unit_bytes(self.dtype))

    def bytes_of(self, pages: tuple[int, ...]) -> int:
        return math.ceil(self.share * self.layout.bytes_of(pages, self.dtype))

    @property
    def rows(self) -> int:
        return rows_for(self.max_num_seqs)

    @property
    def table_words(self) -> int:
        """Of one table with an entry for each page of each row."""
        return self.rows * (ceil_div(self.length, self.layout.page_size) + self.layout.recurrent)


def rows_for(slots: int) -> int:
    """The spare rows let a policy choose among those waiting."""
    return slots + max(4, slots // 4)


def weights(shape: WorkloadShape) -> int:
    if shape.slices:
        return max(weights_of(shape, x) for x, _ in shape.slices)
    return sum(weights_of(shape, x) for x in shape.models)


def weights_of(shape: WorkloadShape, model: Model) -> int:
    return nbytes(weight_shapes(model, shape.dtype, shape.weight_format))


def adapter_slots(shape: WorkloadShape) -> int:
    """With room for one more adapter, on its way in."""
    (slots, rank), models = shape.adapters, [x for x, _ in shape.slices] or shape.models[:1]
    return slots and max(nbytes(slot_shapes(x, slots + 1, rank, shape.dtype)) for x in models)


def state(shape: WorkloadShape) -> int:
    """Tokens, counts of those seen, page and RoPE tables, sample history, and hooks' arrays."""
    rows = shape.rows * (shape.length + shape.models[0].padded_vocab + ROW_WORDS)
    pairs = sum(len(x.frequencies) for model in shape.models for x in transformer.ropes(model))
    ropes = 2 * pairs * shape.length
    history = shape.history * (shape.length + 1 + prefix_hash.WORDS)
    words = rows + len(shape.layout.depths) * shape.table_words + ropes + history
    return WORD * words + nbytes(shape.user.state_types(shape.rows))


def scratch(shape: WorkloadShape) -> int:
    """An upper estimate for the largest step: activations, and logits to sample or to score."""
    model, budget = shape.models[0], shape.token_budget
    widest = 2 * max(x.activation_width for x in model.costs) + 8 * model.width
    segments = max(x.scratch_words for x in model.costs)
    sampled = min(max(shape.max_num_seqs, shape.draft_budget), budget)
    logits = max(6 * sampled, min(budget, HEAD_ROWS))
    encoding = shape.length if model.encoder else 0  # A source is never cut into chunks.
    words = logits * model.padded_vocab + 2 * max(budget, encoding) * widest + segments
    if shape.slices:  # Every batch in flight may be waiting at one stage, with two rows a token.
        words += (len(shape.slices) + 1) * budget * 2 * model.width
    if shape.xla_kernels:
        return WORD * words + _user_scratch(shape) + _xla_scratch(shape)
    return WORD * (words + (_dequantized(shape) if shape.on_cpu else 0)) + _user_scratch(shape)


def scheduler(shape: WorkloadShape, pages: int) -> int:
    """The scheduler's state, with so many pages in all the pools of both tiers."""
    pools = len(shape.layout.depths)
    rows = shape.rows * (shape.length + ROW_WORDS) + (prefix_hash.WORDS + pools) * shape.table_words
    least = pools * (prefix_index.MIN_HINTS + 2 * eviction.LONGEST_QUEUE)
    return WORD * (rows + least) + pages * page_upkeep(shape.layout.page_size)


def page_upkeep(page_size: int) -> int:
    """A page's keys, tokens and counters, and twice its share of the two hash tables."""
    return WORD * (2 * prefix_hash.WORDS + page_size + 8 + 2 * (prefix_index.WAYS + page_size))


def requests_that_fit(shape: WorkloadShape, units: int, length: int) -> int:
    """How many requests of `length` tokens fit at once, with the pools shared to suit them."""
    layout, chunk = shape.layout, shape.token_budget
    each = np.array(layout.most_pages(length, chunk))
    least = layout.least_units(shape.length, chunk)

    def overflow(count: int) -> bool:
        *others, last = np.maximum(-(-count * each // layout.pages_per_unit), least)
        left = units - sum(others)
        return last > left - shape.points.reserve(left)

    return bisect.bisect_left(range(1, units * max(layout.pages_per_unit) + 1), True, key=overflow)


def _user_scratch(shape: WorkloadShape) -> int:
    """The largest function on a tile, and the hooks' outputs of two steps, which may overlap."""
    user, tile = shape.user, 1 if shape.on_cpu else TILE
    functions = [x.fn for x in user.hooks] + ([user.processor] if user.processor else [])
    outputs = sum(math.prod(x.fn.shape) for x in user.readers)
    largest = max((x.scratch_bytes for x in functions), default=0)
    return tile * largest + 2 * WORD * shape.token_budget * outputs


def _xla_scratch(shape: WorkloadShape) -> int:
    """What the XLA kernels take besides: a pass of attention, and copies of weights."""
    model = shape.models[0]
    # The tiles of rows are at most twice the experts, and each tile in a part has a copy of one.
    experts = 2 * max(x.expert_parameters for x in model.costs) // GROUPED_PARTS
    return 2 * MOST_BYTES + shape.dtype.itemsize * (experts + _dequantized(shape))


def _dequantized(shape: WorkloadShape) -> int:
    """A bound on the weights that plain JAX dequantises at once: a layer, or the head."""
    model = shape.models[0]
    if not (shape.weight_format or model.stored_formats):
        model = shape.models[-1]
        if not isinstance(model, MtpHead):
            return 0
    shapes = weight_shapes(model, np.float32)
    dense = (num_parameters(x) - num_parameters(x.get("experts")) for x in shapes["layers"])
    return max(*dense, num_parameters(shapes.get("head")))
