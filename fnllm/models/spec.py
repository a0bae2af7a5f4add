"""A model's structure: a tuple of layer specs."""

import dataclasses
from typing import Any, ClassVar, Literal

from jax.sharding import Mesh

from fnllm.arrays import ceil_div
from fnllm_kernels import Activation, Gate, Recurrence, Routing, Rule

Weights = dict[str, Any]

ROW_TILE, PROJECTION_TILE = 64, 128  # The outputs of the Pallas matmul's tiles.


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of a head's first elements, and the rotation's length."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0


@dataclasses.dataclass(frozen=True)
class PositionBias:
    """A learnt term in self attention's scores, for each head and each bucket of distances."""

    buckets: int
    heads: int
    # The bucket of each distance from query to key, with 0 in the middle. The ends serve beyond.
    table: tuple[int, ...] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    window: int | None = None  # The positions that a token sees, its own included. None is all.
    score_scale: float | None = None  # None is `head_dim ** -0.5`.
    gated: bool = False  # By the sigmoid of columns that follow the values in the projection.
    causal: bool = True  # If not, a token sees all of the source.

    @property
    def scale(self) -> float:
        return self.score_scale or self.head_dim**-0.5

    def sheet_shape(self, page_size: int) -> tuple[int, ...]:
        return 2, self.kv_heads, page_size, self.head_dim


@dataclasses.dataclass(frozen=True)
class LatentAttention:
    """A token leaves one latent and one rotary key, which all the heads share.

    A head's key is a matrix times the latent, then the rotary key; its value is another matrix
    times the latent. Neither is ever formed: the first matrix goes to the query, and the second to
    the mean of the latents.
    """

    heads: int
    rank: int  # Of the latent.
    key_dim: int  # Without the rotary part.
    rotary_dim: int
    value_dim: int
    query_rank: int | None  # If set, queries come through a normed latent too.
    rope: Rope | None
    scale: float
    bias: bool = False  # Of the projections to latents, and out.
    interleaved: bool = False  # Whether checkpoints keep the two elements of a pair adjacent.

    window: ClassVar[None] = None
    causal: ClassVar[bool] = True
    norm_eps: ClassVar[float] = 1e-6  # Of the latents, whatever the model's other norms have.

    @property
    def query_width(self) -> int:
        return self.heads * (self.key_dim + self.rotary_dim)

    def sheet_shape(self, page_size: int) -> tuple[int, ...]:
        return 1, 1, page_size, self.rank + self.rotary_dim


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """A recurrence and a gated norm. The projection holds its inputs, padding, then the gate."""

    recurrence: Recurrence
    gate: Gate
    bias: bool = False  # Of the projections in and out.
    conv_bias: bool = False
    # If set, the projection has no decay, and ends in so many columns for it and for the gate. A
    # second product widens each.
    rank: int | None = None
    sharers: int = 1  # The devices over which the heads of one norm are spread.

    @property
    def width(self) -> int:
        return self.recurrence.heads * self.recurrence.value_dim

    @property
    def columns(self) -> int:
        inputs, gates = self.recurrence.inputs, self.width
        if self.rank:
            inputs, gates = inputs - self.recurrence.decay_channels, 2 * self.rank
        return ceil_div(inputs + gates, PROJECTION_TILE) * PROJECTION_TILE

    @property
    def norm_groups(self) -> int:
        """Mamba-2 norms the heads of a group together. The others' heads share one scale."""
        sizes = self.recurrence
        return sizes.groups if sizes.rule is Rule.MAMBA2 else sizes.heads


@dataclasses.dataclass(frozen=True)
class GatedMlp:
    width: int
    bias: bool = False
    activation: Activation = Activation.SILU
    fused: bool = False  # Whether checkpoints hold the gate and up matrices as one.


@dataclasses.dataclass(frozen=True)
class ReluMlp:
    width: int


@dataclasses.dataclass(frozen=True)
class Experts:
    """Gated MLPs of which each token takes a few, and perhaps one more that all take."""

    routing: Routing
    width: int
    held: int  # By one device.
    naming: Literal["deepseek", "granite", "kimi", "qwen"]  # Of a checkpoint's tensors.
    shared: GatedMlp | None = None
    activation: Activation = Activation.SILU

    @property
    def router_rows(self) -> int:
        return ceil_div(self.routing.experts + self.routing.gates_shared, ROW_TILE) * ROW_TILE


Mixer = Attention | LatentAttention | Recurrent
FeedForward = GatedMlp | ReluMlp | Experts


@dataclasses.dataclass(frozen=True)
class Layer:
    """A mixer and a feed-forward block, each behind an RMS norm and added to the residual."""

    mixer: Mixer
    feed_forward: FeedForward
    cross: Attention | None = None  # A block between the two, which attends to the source.


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that `load` read, which may be gone by the time its successor is saved."""

    name: str  # On the Hub, or a folder's.
    settings: dict[str, bytes]  # Its config and tokenizer, by file name.


@dataclasses.dataclass(frozen=True)
class Split:
    """What a model is one device's share of."""

    whole: "Model"
    devices: int
    mesh: Mesh | None = dataclasses.field(default=None, repr=False)  # None in a plan.


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder's structure. It is hashable, so it can be a static argument of `jax.jit`.

    With a `split`, the layers have the sizes of one device's share.
    """

    vocab_size: int
    width: int
    layers: tuple[Layer, ...]
    norm_eps: float
    tied_head: bool
    context_length: int
    embedding_scale: float = 1.0
    norm_offset: float = 0.0  # Every norm but a gated one multiplies by its weight plus this.
    post_norms: bool = False  # Whether each block's output is normed too, before it is added.
    update_gain: float = 1.0  # Multiplies each block's output.
    logit_gain: float = 1.0
    position_bias: PositionBias | None = None  # One for all the layers.
    # A stack that shares the embedding and has no head. Its input, the user's prompt, is called the
    # source. `context_length` bounds that and the decoder's sequence separately.
    encoder: "Model | None" = None
    decoder_start: int = 0  # With an encoder, the first token of the decoder's sequence.
    unused_layers: int = 0  # That a checkpoint may have after the last, to predict further tokens.
    split: Split | None = None
    origin: Origin | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def padded_vocab(self) -> int:
        """The logits of a token, a whole number of kernel tiles."""
        return ceil_div(self.vocab_size, ROW_TILE) * ROW_TILE

    @property
    def vocab_rows(self) -> int:
        """Those of the embedding and the head that one device holds."""
        return ceil_div(self.vocab_size, ROW_TILE * self.devices) * ROW_TILE

    @property
    def whole(self) -> "Model":
        return self.split.whole if self.split else self

    @property
    def devices(self) -> int:
        return self.split.devices if self.split else 1

    @property
    def mesh(self) -> Mesh | None:
        return self.split.mesh if self.split else None
