"""A model's structure: a tuple of layer specs, with an embedding and a head."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Literal, Self

from jax.sharding import Mesh

from fnllm.arrays import ceil_div
from fnllm.models.layers.base import Cost
from fnllm.models.layers.embedding import table_spec
from fnllm.models.layers.layer import Layer
from fnllm.models.partition import Partition, assign_heads
from fnllm.models.weight_spec import ROW_TILE, Weights, WeightSpec
from fnllm_kernels import Feature


@dataclasses.dataclass(frozen=True)
class PositionBias:
    """A learnt term in self attention's scores, for each head and each bucket of distances."""

    buckets: int
    heads: int
    # The bucket of each distance from query to key, with 0 in the middle. The ends serve beyond.
    table: tuple[int, ...] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Pooling:
    """How the final hidden states of a sequence make its embedding."""

    kind: Literal["last", "mean", "first"] = "last"
    normalize: bool = True  # To a length of 1.


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that `load` read, which may be gone by the time its successor is saved."""

    name: str  # On the Hub, or a folder's.
    settings: dict[str, bytes]  # Its config and tokenizer, by file name.


@dataclasses.dataclass(frozen=True)
class TensorParallel:
    """What a model is one device's shard of."""

    unsharded: "Model"
    devices: int
    mesh: Mesh | None = dataclasses.field(default=None, repr=False)  # None in a memory plan.


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder's structure. It is hashable, so it can be a static argument of `jax.jit`.

    With `tensor_parallel`, the layers have the sizes of one device's shard.
    """

    family: str  # The `model_type` under which it is in the registry.
    vocab_size: int
    width: int
    layers: tuple[Layer, ...]
    tied_head: bool
    context_length: int
    embedding_scale: float = 1.0
    logit_gain: float = 1.0
    logit_cap: float | None = None  # Logits become `cap * tanh(logits / cap)`.
    learned_positions: bool = False  # Whether each position's vector is added to the embedding.
    position_bias: PositionBias | None = None  # One for all the layers.
    # A stack that shares the embedding and has no head. Its input, the user's prompt, is called the
    # source. `context_length` bounds that and the decoder's sequence separately.
    encoder: "Model | None" = None
    decoder_start: int = 0  # With an encoder, the first token of the decoder's sequence.
    labels: tuple[str, ...] = ()  # Of a sequence classifier, whose head is the weight "score".
    pad_token_id: int | None = None  # A classifier reads the last token that is not this one.
    problem_type: str | None = None  # A classifier's, as in transformers.
    pooling: Pooling | None = None  # Set if the checkpoint states one.
    generates: bool = True  # If not, it has no LM head, and the embedding stands in for one.
    mtp_prefix: str | None = None  # Of the tensors of a head for multi-token prediction.
    unused_tensors: tuple[str, ...] = ()  # Prefixes of the tensors that loading skips.
    # A checkpoint's 16-bit type, if a float32 engine holds the matrices in it without widening.
    matrix_dtype: str | None = None
    # The matrices that are held as a quantised checkpoint stores them: each one's path and format.
    stored_formats: tuple[tuple[str, Hashable], ...] = dataclasses.field(default=(), repr=False)
    tensor_parallel: TensorParallel | None = None
    origin: Origin | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        # One kernel adds a layer's last update and norms the next layer's input.
        ends = {(x.norm, x.ends_in_norm, x.update_gain, x.output_gain) for x in self.layers}
        if len(ends) != 1:
            raise ValueError("A model's layers must agree in their norm, its place and their gain.")
        if len({x.embedding for x in self.layers}) != 1:
            raise ValueError("A model's layers must agree in their per-layer embedding.")

    @property
    def padded_vocab(self) -> int:
        """The logits of a token, a whole number of kernel tiles."""
        return ceil_div(self.vocab_size, ROW_TILE) * ROW_TILE

    @property
    def head_name(self) -> str:
        """The key of the LM head's matrix in the weights."""
        return "embedding" if self.tied_head else "head"

    @property
    def unsharded(self) -> "Model":
        return self.tensor_parallel.unsharded if self.tensor_parallel else self

    @property
    def devices(self) -> int:
        return self.tensor_parallel.devices if self.tensor_parallel else 1

    @property
    def mesh(self) -> Mesh | None:
        return self.tensor_parallel.mesh if self.tensor_parallel else None

    @property
    def kernel_features(self) -> list[Feature]:
        needs = {Feature.SCORE_BIAS: self.position_bias, Feature.NON_CAUSAL: self.encoder}
        return [feature for feature, needed in needs.items() if needed]

    @property
    def costs(self) -> list[Cost]:
        """Of each layer's mixer and feed-forward block."""
        blocks = (block for x in self.layers for block in (x.mixer, x.feed_forward) if block)
        return [block.cost(self.width) for block in blocks]

    @functools.cached_property
    def weight_specs(self) -> Weights:
        """A `WeightSpec` for each weight, partitioned among this model's devices."""
        model, devices = self.unsharded, self.devices
        embedding = table_spec(self.vocab_size, self.width, devices)
        specs: Weights = {"embedding": embedding, **model._stack_specs(devices)}
        if model.encoder:
            specs["encoder"] = model.encoder._stack_specs(devices)
        if not self.tied_head:
            specs["head"] = dataclasses.replace(embedding, quantizable=True)
        if self.labels:
            rows = ceil_div(len(self.labels), ROW_TILE) * ROW_TILE
            specs["score"] = WeightSpec((rows, self.width))
        return specs

    def with_matrix_dtype(self, dtype: str | None) -> "Model":
        return dataclasses.replace(self.unsharded, matrix_dtype=dtype).on_mesh(self.mesh)

    def on_mesh(self, mesh: Mesh | None) -> "Model":
        return self.unsharded._shard(mesh.size, mesh) if mesh else self

    def for_devices(self, devices: int) -> "Model":
        """For sizing alone: it needs no devices, and cannot run."""
        return self if devices == self.devices else self.unsharded._shard(devices, None)

    def _shard(self, devices: int, mesh: Mesh | None) -> Self:
        return dataclasses.replace(
            self,
            layers=tuple(x.shard(devices) for x in self.layers),
            encoder=self.encoder and self.encoder._shard(devices, mesh),
            tensor_parallel=TensorParallel(self, devices, mesh),
        )

    def _stack_specs(self, devices: int) -> Weights:
        distinct = {x: x.weights(self.width, devices) for x in dict.fromkeys(self.layers)}
        specs = {
            "layers": [distinct[x] for x in self.layers],
            **self.layers[-1].norm.weights("final_norm", self.width),
        }
        if self.learned_positions:
            specs["position_embedding"] = WeightSpec((self.context_length, self.width))
        if per_layer := self.layers[0].embedding:
            sizes = self.vocab_size, self.width, len(self.layers), devices
            specs["per_layer_embedding"] = per_layer.model_weights(*sizes)
        if bias := self.position_bias:
            heads = Partition(1, assign_heads(devices, bias.heads, bias.heads)[0])
            shape = bias.buckets, bias.heads
            specs["position_bias"] = WeightSpec(shape, heads, always_float32=True)
        return specs
