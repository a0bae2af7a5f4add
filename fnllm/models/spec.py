"""A model's structure: a tuple of layer specs, with an embedding and a head."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import Literal, Self, cast

import jax
from jax.sharding import Mesh

from fnllm.arrays import ceil_div
from fnllm.errors import InputError
from fnllm.models.layers.base import Cost
from fnllm.models.layers.embedding import table_spec
from fnllm.models.layers.layer import Layer
from fnllm.models.mesh import Device, Place, mesh_or_device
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
    def unsharded(self) -> Self:
        return cast(Self, self.tensor_parallel.unsharded) if self.tensor_parallel else self

    @property
    def devices(self) -> int:
        return self.tensor_parallel.devices if self.tensor_parallel else 1

    @property
    def mesh(self) -> Mesh | None:
        return self.tensor_parallel.mesh if self.tensor_parallel else None

    @property
    def device(self) -> Device | None:
        """With no mesh, the device that holds it, unless that is JAX's default."""
        return None

    @property
    def place(self) -> Place:
        return self.device or mesh_or_device(self.mesh)

    @property
    def local_devices(self) -> list[Device]:
        return self.mesh.local_devices if self.mesh else [self.place]

    @property
    def whole(self) -> "Model":
        """With all its layers, which a `ModelSlice` lacks."""
        return self

    @property
    def first_layer(self) -> int:
        """The index that `layers[0]` has in the whole model."""
        return 0

    @property
    def is_first(self) -> bool:
        """Whether it embeds the tokens."""
        return self.first_layer == 0

    @property
    def is_last(self) -> bool:
        """Whether it has the head."""
        return self.first_layer + len(self.layers) == len(self.whole.layers)

    def own(self, tree: Weights) -> Weights:
        """Its part of a tree that is shaped like the whole model's weights."""
        return tree

    def slices(self, count: int) -> tuple["ModelSlice", ...]:
        """For each stage of a pipeline, on no device yet.

        Layers that are left over go to the stages before the last, which also has the head.
        """
        model, (each, extra) = self.unsharded, divmod(len(self.layers), count)
        if self.encoder:
            raise InputError("an encoder-decoder model cannot have a pipeline_parallel_size")
        if not each:
            layers = f"the model has only {len(self.layers)} layers"
            raise InputError(f"pipeline_parallel_size is {count}, but {layers}")
        sizes = (each + (count - 1 - extra <= i < count - 1) for i in range(count))
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return tuple(model._slice(*x).for_devices(self.devices) for x in bounds)

    def _slice(self, start: int, stop: int) -> "ModelSlice":
        formats = []
        for path, format in self.stored_formats:
            name, *rest = path.split("/")
            if name != "layers":
                formats.append((path, format))
            elif start <= int(rest[0]) < stop:
                formats.append(("/".join([name, str(int(rest[0]) - start), *rest[1:]]), format))
        fields = {x.name: getattr(self, x.name) for x in dataclasses.fields(Model)}
        fields |= {"layers": self.layers[start:stop], "stored_formats": tuple(formats)}
        return ModelSlice(**fields, source=self, start=start)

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

    def on_mesh(self, mesh: Mesh | None) -> Self:
        return self.unsharded._shard(mesh.size, mesh) if mesh else self

    def for_devices(self, devices: int) -> Self:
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSlice(Model):
    """The consecutive layers of one pipeline stage, numbered from 0.

    The first stage has the embeddings, and the last has the heads. Each has the other weights that
    belong to no layer, which are small.
    """

    source: Model = dataclasses.field(repr=False)  # Whole and unsharded.
    start: int
    device_id: int | None = None  # A `Device` could be no part of a stored program's key.

    @property
    def device(self) -> Device | None:
        return next((x for x in jax.local_devices() if x.id == self.device_id), None)

    @functools.cached_property
    def whole(self) -> Model:
        return self.source.for_devices(self.devices)

    @property
    def first_layer(self) -> int:
        return self.start

    @functools.cached_property
    def weight_specs(self) -> Weights:
        return self.own(self.whole.weight_specs)

    def own(self, tree: Weights) -> Weights:
        inputs = {"embedding", "position_embedding", "per_layer_embedding"}
        heads = {self.head_name, "score"}
        held = (inputs if self.is_first else set()) | (heads if self.is_last else set())
        kept = {name: x for name, x in tree.items() if name not in (inputs | heads) - held}
        return kept | {"layers": tree["layers"][self.start : self.start + len(self.layers)]}

    def on_devices(self, devices: Mesh) -> Self:
        if devices.size > 1:
            return self.on_mesh(devices)
        return dataclasses.replace(self, device_id=devices.devices[0].id)
