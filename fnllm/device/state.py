"""What the accelerator keeps between steps, and the static config that goes with it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Float32, Int32, PyTree

import fnllm_kernels as kernels
from fnllm.arrays import zeros
from fnllm.cache.layout import Layout
from fnllm.device import sample_history
from fnllm.device.sample_history import SampleHistory
from fnllm.device.user_functions import UserCode, UserState
from fnllm.models import kv_layout, rope, transformer
from fnllm.models.hooks import HookSpec
from fnllm.models.kv_layout import ModelLayout
from fnllm.models.mtp import MtpHead
from fnllm.models.rope import Rope
from fnllm.models.spec import Model
from fnllm.models.weight_formats import WeightFormat
from fnllm.models.weight_spec import Weights
from fnllm.sampling import tensors
from fnllm.scheduler.config import SchedulerConfig
from fnllm_kernels import Backend, Ragged, SamplingTensors, TokenCounts
from fnllm_kernels.paging import Arena, Tables


class HiddenStates(NamedTuple):
    """The head's input, which is the final norm times `logit_gain`, and the runs it came from."""

    runs: Ragged
    states: Float[Array, "n width"]


Drafts = Int32[Array, "runs drafts"]  # A row's end at the first that is no token, such as -1.


class ProposeFn(Protocol):
    def __call__(
        self,
        config: "DeviceConfig",
        weights: Weights,
        device: "DeviceState",
        row: Int32[Array, " runs"],
        room: Int32[Array, " runs"],
        greedy: bool,
    ) -> tuple["DeviceState", Drafts]:
        """Before the forward pass: guesses at what follows each row. The first `room` are used.

        `greedy` says that every one of those rows takes its likeliest token.
        """


class OfferFn(Protocol):
    def __call__(
        self, config: "DeviceConfig", device: "DeviceState", row: Int32[Array, " runs"]
    ) -> Int32[Array, " runs"]:
        """After sampling: how many drafts each row could have, for the scheduler to make room."""


class InitFn(Protocol):
    def __call__(self, config: "DeviceConfig", rows: int) -> PyTree:
        """The drafter's first state. On a mesh it is replicated, so it must hold no dict."""


class ObserveFn(Protocol):
    def __call__(
        self, config: "DeviceConfig", weights: Weights, device: "DeviceState", hidden: HiddenStates
    ) -> "DeviceState":
        """After `offer`: updates the state, given the hidden state of every token of the step."""


def offer_all(config: "DeviceConfig", device: "DeviceState", row: Array) -> Int32[Array, " runs"]:
    return jnp.full_like(row, config.drafts)


class Drafter(NamedTuple):
    """Guesses at a row's next tokens, as pure functions. See docs/scheduling.md.

    Its state is `device.drafter`. Nothing else that it changes is kept, so no result can change.
    """

    propose: ProposeFn
    offer: OfferFn = offer_all
    init: InitFn = lambda config, rows: ()
    observe: ObserveFn | None = None


class Speculation(NamedTuple):
    drafter: Drafter
    drafts: int  # As in `SchedulerConfig`.
    budget: int
    history: int = 0  # The samples that `device.history` holds.


@dataclasses.dataclass(frozen=True)
class DeviceConfig:
    layout: Layout
    model_layouts: tuple[ModelLayout, ...]  # The model's, and the draft model's if there is one.
    dtype: np.dtype
    backend: Backend
    speculation: Speculation | None = None
    adapter_slots: int = 0
    adapter_rank: int = 0
    weight_format: WeightFormat | None = None
    user: UserCode = dataclasses.field(default_factory=UserCode)

    @property
    def drafts(self) -> int:
        return self.speculation.drafts if self.speculation else 0

    @property
    def history(self) -> int:
        return self.speculation.history if self.speculation else 0

    @property
    def observes(self) -> bool:
        return bool(self.speculation and self.speculation.drafter.observe)

    def sampled_rows(self, runs: int, tokens: int) -> int:
        """The most positions that a step of this size samples at."""
        return min(tokens, max(runs, self.speculation.budget)) if self.speculation else runs

    @property
    def model(self) -> Model:
        return self.model_layouts[0].model

    @property
    def mtp_head(self) -> MtpHead | None:
        draft = self.model_layouts[-1].model
        return draft if isinstance(draft, MtpHead) else None

    @property
    def mesh(self) -> Mesh | None:
        return self.model.mesh

    @property
    def own_hooks(self) -> dict[int, HookSpec]:
        """Those of this pipeline stage, by their index among all, with its numbers for layers."""
        first, layers = self.model.first_layer, range(len(self.model.layers))
        hooks = (x._replace(layer=x.layer - first) for x in self.user.hooks)
        return {i: x for i, x in enumerate(hooks) if x.layer in layers}

    def of_slice(self, part: Model) -> "DeviceConfig":
        layout, own = kv_layout.of_slice(part, self.layout, self.model_layouts[0], self.dtype)
        return dataclasses.replace(self, layout=layout, model_layouts=(own,))

    def with_model(self, model: Model) -> "DeviceConfig":
        target, *draft = self.model_layouts
        layouts = dataclasses.replace(target, model=model), *draft
        return dataclasses.replace(self, model_layouts=layouts)


class DeviceRows(NamedTuple):
    """The device's own account of each row, which may be a step ahead of the scheduler's."""

    tokens: Int32[Array, "rows max_model_len"]
    prompt_length: Int32[Array, " rows"]
    source_length: Int32[Array, " rows"]  # Of the encoder's input, if the model has one.
    length: Int32[Array, " rows"]
    limit: Int32[Array, " rows"]
    computed: Int32[Array, " rows"]
    drafts: Int32[Array, " rows"]  # Behind `length`, from `propose` until `sample`.
    accepted: Int32[Array, " rows"]  # Of the last ones. A stored recurrent state lacks them.
    done: Bool[Array, " rows"]
    seen: TokenCounts


class DeviceState(NamedTuple):
    arena: Arena
    tables: tuple[Tables, ...]  # One for each pool.
    rope_tables: tuple[tuple[Float32[Array, "max_model_len 2 pairs"], ...], ...]  # By model.
    sequences: DeviceRows
    rules: SamplingTensors
    drafter: PyTree = ()
    history: SampleHistory | None = None
    user: UserState | None = None  # Of hooks and a logits processor, if there are any.


def rope_tables(
    config: DeviceConfig, sizes: SchedulerConfig, make: Callable[[Rope, int], PyTree] = rope.table
) -> PyTree:
    ropes = (transformer.ropes(x.model) for x in config.model_layouts)
    return tuple(tuple(make(x, sizes.max_model_len) for x in own) for own in ropes)


def init(
    config: DeviceConfig, sizes: SchedulerConfig, rope_tables: PyTree, user: UserState | None = None
) -> DeviceState:
    rows, length, layout = sizes.rows, sizes.max_model_len, config.layout
    dtype = kernels.storage_dtype(kernels.FP8 if layout.fp8 else config.dtype, config.backend)
    return DeviceState(
        arena=jnp.zeros((sizes.units * layout.unit_sheets, *layout.sheet_shape), dtype),
        tables=tuple(zeros(rows, sizes.max_pages) for _ in sizes.pages),
        rope_tables=jax.tree.map(jnp.array, rope_tables),
        sequences=DeviceRows(
            tokens=zeros(rows, length),
            prompt_length=zeros(rows),
            source_length=zeros(rows),
            length=zeros(rows),
            limit=zeros(rows),
            computed=zeros(rows),
            drafts=zeros(rows),
            accepted=zeros(rows),
            done=jnp.zeros(rows, bool),
            seen=zeros(rows, config.model.padded_vocab),
        ),
        rules=jax.tree.map(jnp.array, tensors.blank(rows)),
        drafter=config.speculation.drafter.init(config, rows) if config.speculation else (),
        history=sample_history.init(config.history, rows, length) if config.history else None,
        user=jax.tree.map(jnp.array, user),
    )
