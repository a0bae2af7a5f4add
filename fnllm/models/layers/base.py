"""The interface of a layer's blocks, and what they are told about the batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Float32, Int32, PyTree

import fnllm_kernels as kernels
from fnllm.arrays import Int
from fnllm.models import mesh
from fnllm.models.rope import Rope
from fnllm.models.weight_spec import Weights, WeightSpec
from fnllm_kernels import Activation, Backend, Ragged, Recurrence, TokenTree, derivatives
from fnllm_kernels.paging import Arena, Tables

Out = TypeVar("Out")
Hidden = Float[Array, "tokens width"]


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    eps: float
    offset: float = 0.0  # The norm multiplies by its weight plus this.

    def weight(self, *shape: int) -> WeightSpec:
        return WeightSpec(shape, dummy=(1 - self.offset, 1 / 4))

    def weights(self, name: str, width: int) -> Weights:
        return {name: self.weight(width)}

    @property
    def options(self) -> dict[str, float]:
        """For the norm kernels."""
        return {"eps": self.eps, "scale_offset": self.offset}


@dataclasses.dataclass(frozen=True)
class LayerNorm:
    eps: float

    offset: ClassVar[float] = 0.0

    def weights(self, name: str, width: int) -> Weights:
        scale, bias = (WeightSpec((width,), dummy=(centre, 1 / 4)) for centre in (1, 0))
        return {name: scale, f"{name}_bias": bias}

    @property
    def options(self) -> dict[str, float]:
        return {"eps": self.eps, "subtract_mean": True}


Norm = RmsNorm | LayerNorm


class KvCacheSpec(NamedTuple):
    """What an attention layer keeps for each token."""

    parts: int  # Keys and values, or 1 for a latent.
    kv_heads: int
    head_dim: int
    window: int | None = None
    reused: bool = False  # If so, the layer has the sheets of the last layer with that window.

    def sheet_shape(self, page_size: int) -> tuple[int, ...]:
        return self.parts, self.kv_heads, page_size, self.head_dim


class StateCacheSpec(NamedTuple):
    """What a recurrent layer keeps for a whole prefix."""

    recurrence: Recurrence


class Cost(NamedTuple):
    """What the memory planner and the simulator need to know of a block, besides its weights."""

    activation_width: int = 0  # Half the elements that a token has at the block's widest.
    scratch_words: int = 0  # Whatever the number of tokens.
    flops_per_key: int = 0  # For one query, over all the heads.
    expert_parameters: int = 0
    idle_parameters: int = 0  # Those of the experts that a token is not sent to.
    tokens_for_all_experts: int = 1  # The fewest that can reach every expert.


@struct.dataclass
class ForwardBatch:
    """The runs of tokens in a forward pass. `RecurrentRuns` explains `replay` and `keep`."""

    runs: Ragged
    replay: Int32[Array, " runs"]
    keep: Int32[Array, " runs"]
    lora_slot: Int32[Array, " runs"] | None = None
    source_length: Int32[Array, " runs"] | None = None  # Of the encoder's input.
    # These two change speed alone, as `plan_attention` says.
    decoding: bool = struct.field(pytree_node=False, default=False)
    page_ids: Tables | None = None


# From a batch, its padded size, the arena and its pool's page tables to a kernel's work items.
Planner = Callable[[ForwardBatch, int, Arena, Tables, Backend], PyTree]


@dataclasses.dataclass(frozen=True)
class BlockContext:
    """What a layer's blocks need besides weights."""

    backend: Backend
    devices: int
    max_drafts: int  # That a recurrent state has room for.
    live: Int  # How many tokens are real.
    lora_slot: Int32[Array, " tokens"] | None  # Past the last slot is no adapter.
    position: Int32[Array, " tokens"]
    layer_embedding: Float[Array, "tokens size"] | None  # From a `PerLayerEmbedding`.
    cos_sin: Float32[Array, "tokens 2 pairs"] | None
    score_bias: Float32[Array, "distances heads"] | None
    plan: PyTree  # From the mixer's `planner`.
    table: Tables
    cross_plan: PyTree  # These two are cross attention's.
    cross_table: Tables
    layer_offset: Int  # Of the layer's first sheet within a page.
    token_sheet: Int32[Array, " tokens"]  # The first sheet of each token's page,
    token_offset: Int32[Array, " tokens"]  # and the token's place in that page.
    tree: TokenTree | None = None  # Set in a pass that is differentiated, of whole sequences.

    @property
    def slot_mapping(self) -> tuple[Int, Int32[Array, " tokens"], Int32[Array, " tokens"]]:
        """Where the tokens' keys and values go."""
        return self.layer_offset, self.token_sheet, self.token_offset

    def kernel(self, kernel: Callable[..., Out]) -> Callable[..., Out]:
        """The kernel for this batch and back end, with derivatives if the pass needs them."""
        return bind_kernel(kernel, self.live, self.backend, differentiable=bool(self.tree))

    def constant(self, fn: Callable[..., Out], *args: PyTree) -> Out:
        """Calls `fn`, which uses the arena and so has no derivatives."""
        return derivatives.constant(fn, *args) if self.tree else fn(*args)

    def linear(self, x: Hidden, weights: Weights, activation: Activation | None = None) -> Hidden:
        """`weights` are a matrix, and perhaps a bias and LoRA slots."""
        matmul = self.kernel(kernels.matmul)
        return matmul(x, **weights, slot=self.lora_slot, dtype=x.dtype, activation=activation)

    def rms_norm(self, norm: RmsNorm, x: Hidden, scale: Float[Array, " width"]) -> Hidden:
        return self.kernel(kernels.rms_norm)(x, scale, **norm.options)

    def elementwise(self, fn: Callable[..., Array], x: Hidden, *weights: Array) -> Hidden:
        """`fn(x, *weights)` in float32, with bits that do not depend on the batch.

        `fn` is plain JAX. It must not add up along an axis, as only a kernel fixes that order.
        """

        def rounded(x: Hidden, weights: tuple[Array, ...]) -> Hidden:
            return kernels.round_to(fn(*(y.astype(jnp.float32) for y in (x, *weights))), x.dtype)

        def exact(x: Hidden, weights: tuple[Array, ...]) -> Hidden:
            return by_row(self.backend, lambda row: rounded(row, weights), self.live, x)

        value = self.constant(exact, x, weights)
        return derivatives.with_gradient_of(value, rounded(x, weights)) if self.tree else value

    def project_out(self, x: Float[Array, "tokens ..."], weights: Weights) -> Hidden:
        """A row-parallel linear layer over all of a token's heads."""
        return mesh.all_reduce(self.linear(x.reshape(len(x), -1), weights), self.devices)


def by_row(backend: Backend, fn: Callable[..., Out], live: Int | None, *args: PyTree) -> Out:
    """On a CPU, XLA rounds even elementwise functions differently as shapes change."""
    return kernels.map_rows(fn, live, *args) if is_looped(backend) else fn(*args)


def is_looped(backend: Backend) -> bool:
    return backend in (Backend.PORTABLE, Backend.NATIVE)


def bind_kernel(
    kernel: Callable[..., Out], live: Int | None, backend: Backend, differentiable: bool
) -> Callable[..., Out]:
    kernel = derivatives.differentiable(kernel) if differentiable else kernel
    return functools.partial(kernel, live=live, backend=backend)


class Sublayer(Protocol):
    """A frozen, hashable spec. `width` is that of the residual stream."""

    def weights(self, width: int, devices: int) -> Weights:
        """A `WeightSpec` for each weight, partitioned among so many devices."""

    def shard(self, devices: int) -> Self:
        """The block that each device runs. Raises `InputError` if it cannot be split."""

    def cost(self, width: int) -> Cost: ...


class Mixer(Sublayer, Protocol):
    """The block that looks at other tokens: attention, or a recurrence."""

    @property
    def cache(self) -> KvCacheSpec | StateCacheSpec: ...

    @property
    def rope(self) -> Rope | None: ...

    @property
    def planner(self) -> Planner:
        """Runs once in a forward pass, for all of a pool's layers whose planners are equal."""

    def apply(
        self, weights: Weights, context: BlockContext, arena: Arena, x: Hidden
    ) -> tuple[Arena, Hidden]:
        """If `context.tree` is set, the output must be differentiable. The arena need not be."""


class FeedForward(Sublayer, Protocol):
    """The block that takes each token alone."""

    def apply(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden: ...
