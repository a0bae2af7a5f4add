"""A rollout back end for Tunix, and an actor with which Tunix can train any of fnllm's families."""

import contextlib
import dataclasses
import importlib
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Float32, Int
from tunix.generate import utils as tunix_utils
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput
from tunix.rl.utils import put_params_on_memory_kind

from fnllm.arrays import OUT_OF_RANGE
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.integrations.completions import require_finished
from fnllm.integrations.engine_defaults import ADAPTER, default_options
from fnllm.integrations.flax_nnx import CausalLM
from fnllm.models import transformer
from fnllm.models.checkpoint import assembly, hub, loader
from fnllm.models.spec import Model
from fnllm.option_models import with_changes
from fnllm.sampling.params import SamplingParams
from fnllm.validation import show
from fnllm_kernels import Backend

__all__ = ["TunixActor", "TunixRollout"]

# From an actor's state to weights under "params" and an adapter under "lora", as in `CausalLM`.
Converter = Callable[[nnx.State], dict[str, Any]]

# The fields of `RolloutConfig` that may differ from their defaults. Tunix reads the last row.
_SUPPORTED = {
    *("max_tokens_to_generate", "temperature", "top_p", "top_k", "seed", "eos_tokens"),
    *("max_prompt_length", "kv_cache_size", "data_type", "return_logprobs"),
    *("tensor_parallel_size", "data_parallel_size"),
    *("max_response_length", "episode_timeout", "overlong_filter"),
}


class TunixActor(CausalLM):
    """A `CausalLM` that can be Tunix's actor or reference. Its layers have the sampler's bits."""

    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        positions: Int[Array, "batch length"],
        cache: None,
        attention_mask: Bool[Array, "batch length length"] | None,
        skip_lm_head: bool = False,
    ) -> tuple[Float[Array, "batch length features"], None]:
        """The logits, or the head's input. The causal mask's diagonal marks the padding."""
        if cache is not None:
            raise InputError("a TunixActor takes no cache; sample with rollout_engine=TunixRollout")
        if attention_mask is None:
            raise InputError("a TunixActor needs an attention mask, so it cannot take packed rows")
        is_token = jnp.diagonal(attention_mask, axis1=1, axis2=2).astype(bool)
        row = jnp.arange(len(tokens))[:, None]
        column = jnp.where(is_token, positions, OUT_OF_RANGE)
        aligned = jnp.zeros_like(tokens).at[row, column].set(tokens, mode="drop")
        # Only hidden states are wanted, so only each sequence's last token is scored.
        is_last = jnp.arange(tokens.shape[1]) == is_token.sum(axis=1, keepdims=True) - 1
        hidden = self.logprobs(aligned, is_last, return_hidden=True)[1][row, positions]
        return hidden if skip_lm_head else self.compute_final_logits(hidden), None

    def compute_final_logits(
        self, hidden: Float[Array, "batch length width"]
    ) -> Float32[Array, "batch length vocab"]:
        model, flat = self.model, hidden.reshape(-1, hidden.shape[-1])
        flat = (flat.astype(jnp.float32) * model.logit_gain).astype(flat.dtype)
        logits = transformer.logits(model, Backend.DIFFERENTIABLE, self.weights, flat)
        return logits[:, : model.vocab_size].reshape(*hidden.shape[:-1], -1)


class TunixRollout(BaseRollout):
    """Give the class as `rollout_engine=`, or a `functools.partial` of it with more keywords.

    Args:
      model: For one of Tunix's own models, the name or folder of its Hugging Face checkpoint. Only
        the config and the tokenizer are read. A `TunixActor` needs none.
      **engine_options: The Engine's. Tunix gives the other arguments.

    Attributes:
      engine: It has its own copy of the weights, and shares them among the devices of `mesh`.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: TokenizerAdapter,
        mesh: Mesh,
        rollout_config: RolloutConfig,
        model: hub.ModelName | None = None,
        **engine_options: Any,
    ) -> None:
        self._tokenizer, self._temperature = tokenizer, rollout_config.temperature
        self._devices, self._lock, self._sampled = max(mesh.size, 1), threading.Lock(), 0
        self._adapter: str | None = None
        self._convert: Converter
        if isinstance(rollout_actor, CausalLM):
            if model is not None:
                raise InputError("a TunixActor knows its checkpoint, so leave out model=")
            spec, self._convert = rollout_actor.model, nnx.to_pure_dict
            options = default_options(rollout_actor.adapter) | _options_of(rollout_actor)
            self._adapter = ADAPTER if rollout_actor.adapter else None
        elif model is None:
            raise InputError(
                "one of Tunix's own models needs its checkpoint's name: "
                "give rollout_engine=functools.partial(TunixRollout, model=name)"
            )
        else:
            spec = loader.read_model(hub.find(model))
            self._convert, options = _converter(spec, rollout_actor), default_options(None)
        if rollout_config.data_type is not None:
            options["dtype"] = rollout_config.data_type
        options["max_model_len"] = min(rollout_config.kv_cache_size, spec.context_length)
        options |= engine_options
        self._dtype = loader.resolve_dtype(options.get("dtype", "auto"))
        self._sampling_params(rollout_config)  # So that a refusal comes before any compilation.
        if not mesh.empty and mesh.devices.ravel().tolist() != jax.devices()[:1]:
            options["mesh"] = mesh
        arrays = self._convert(put_params_on_memory_kind(nnx.state(rollout_actor), "device"))
        self.engine = Engine(model or spec, weights=arrays["params"], **options)
        if self._adapter:
            self.engine.update_params(arrays["lora"], adapter=self._adapter)

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> RolloutOutput:
        """One completion for each prompt. Its tokens include a final EOS, and its text does not."""
        params = self._sampling_params(rollout_config)
        rows = tunix_utils.resolve_prompt_tokens(prompts, prompt_token_ids, self._tokenize)
        most_tokens = rollout_config.max_tokens_to_generate
        room = min(rollout_config.kv_cache_size, self.engine.max_model_len) - most_tokens
        if (longest := max(map(len, rows))) > room:
            raise InputError(
                f"a prompt has {longest} tokens; kv_cache_size and max_model_len leave room for "
                f"{room} before max_tokens_to_generate"
            )
        seeds = self._next_seeds(rollout_config.seed, len(rows))
        each = [with_changes(params, seed=x) for x in seeds]
        outs = self.engine.generate(rows, each, adapter=self._adapter, progress=False)
        require_finished(outs, most_tokens)
        padded, lengths, _ = tunix_utils.left_pad_prompt_tokens(
            rows, rollout_config.max_prompt_length, self.pad_id(), max_allowed_length=room
        )
        without_eos = [x.token_ids[: len(x.token_ids) - (x.finish_reason == "stop")] for x in outs]
        logprobs = [np.array(x.logprobs, np.float32) for x in outs]
        return RolloutOutput(
            text=[self._tokenizer.decode(x) for x in without_eos],
            logits=None,
            tokens=[np.array(x.token_ids, np.int32) for x in outs],
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(
        self,
        prompt_tokens: Int[Array, "batch width"],
        completion_tokens: Int[Array, "batch length"],
    ) -> Float32[Array, "batch length"]:
        """The completions' logprobs, and 0 for padding. PPO takes them for the old policy's."""
        if self._temperature not in (0, 1):
            raise InputError(
                f"PPO needs temperature=1 with this rollout, not {self._temperature}: "
                "an Engine scores given tokens only at that temperature"
            )
        tokens = np.hstack([prompt_tokens, completion_tokens])
        is_token, logprobs = tokens != self.pad_id(), np.zeros(tokens.shape, np.float32)
        rows = [x[mask] for x, mask in zip(tokens, is_token, strict=True)]
        scores = self.engine.score(rows, adapter=self._adapter, progress=False)
        logprobs[is_token] = [*itertools.chain.from_iterable([0, *x] for x in scores)]
        return jnp.asarray(logprobs[:, prompt_tokens.shape[1] :])

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """`params` is the actor's state, already filtered: its weights, its adapter, or both."""
        if not params:  # With `offload_to_cpu`, Tunix also sends the state of `model()`.
            return
        with _allow_transfers():
            arrays = self._convert(put_params_on_memory_kind(params, "device"))
            if "params" in arrays:
                self.engine.update_params(arrays["params"])
            if "lora" in arrays:
                self.engine.update_params(arrays["lora"], adapter=self._adapter)

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """The Engine shares no arrays with the actor, so Tunix must send it each update."""

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """Frees the KV cache. An Engine always keeps its weights."""
        self.engine.sleep()

    def restore_after_training(self) -> None:
        with _allow_transfers():
            self.engine.wake_up()

    def close(self) -> None:
        self.engine.close()

    def _tokenize(self, text: str) -> list[int]:
        """As Tunix's own sampler does: with one BOS token, unless its id is 0."""
        tokenizer = self._tokenizer
        bos = [tokenizer.bos_id()] if tokenizer.bos_id() else []
        ids = tokenizer.dedup_bos_ids(bos + tokenizer.encode(text))
        if self.pad_id() in ids:
            raise InputError(
                f"a prompt holds the pad token, {self.pad_id()}, which Tunix's trainer would skip; "
                "give the tokenizer a pad_token that no prompt uses"
            )
        return ids

    def _next_seeds(self, seed: Any, count: int) -> list[int]:
        """Tunix gives every call the same seed, even calls that sample one group one by one."""
        with self._lock:
            first, self._sampled = self._sampled, self._sampled + count
        if jnp.issubdtype(getattr(seed, "dtype", int), jax.dtypes.prng_key):
            seed = jax.random.key_data(seed)
        words = [x % 2**64 for x in np.ravel(0 if seed is None else seed).tolist()]
        generators = (np.random.default_rng([first + i, *words]) for i in range(count))
        return [int(x.integers(2**53)) for x in generators]

    def _sampling_params(self, config: RolloutConfig) -> SamplingParams:
        default = RolloutConfig()
        for name in (x.name for x in dataclasses.fields(config) if x.name not in _SUPPORTED):
            if (value := getattr(config, name)) != getattr(default, name):
                raise InputError(f"RolloutConfig's {name}={show(value)} is not supported by fnllm")
        if config.data_parallel_size not in (-1, 1):
            raise InputError("data_parallel_size must be 1: one Engine spans the rollout's mesh")
        if config.tensor_parallel_size not in (-1, self._devices):
            raise InputError(f"tensor_parallel_size must be the mesh's size, {self._devices}")
        if config.data_type is not None and np.dtype(config.data_type) != self._dtype:
            raise InputError(f"data_type must be the Engine's dtype, {self._dtype}")
        if config.top_p is None and config.temperature != 0:
            raise InputError(
                "top_p=None is greedy in some of Tunix's samplers, and not in others; "
                "set temperature=0 or top_p=1"
            )
        return SamplingParams(
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            ignore_eos=True,
            # The trainer skips a pad token, so it would score what follows one in another context.
            stop_token_ids=[*(config.eos_tokens or [self.eos_id()]), self.pad_id()],
            logprobs_mode="processed_logprobs",
        )


def _options_of(actor: CausalLM) -> dict[str, Any]:
    """The Engine's options under which it has the actor's bits."""
    options: dict[str, Any] = {"dtype": actor.dtype, "kernels": actor.kernels}
    if actor.page_size:
        options["page_size"] = actor.page_size
    return options


def _allow_transfers() -> contextlib.AbstractContextManager[None]:
    """On a CPU, Tunix forbids transfers during a sync. The scheduler's inputs are on the host."""
    return jax.transfer_guard("allow")


def _converter(model: Model, actor: nnx.Module) -> Converter:
    """For one of Tunix's own models, by way of its export to Hugging Face's tensors."""
    if jax.tree.leaves(nnx.state(actor, nnx.LoRAParam)):
        raise InputError(
            "LoRA on Tunix's own models is not supported; give a TunixActor an adapter"
        )
    package = type(actor).__module__.rpartition(".")[0]
    if not package.startswith("tunix.models."):
        kind = type(actor).__name__
        raise InputError(f"the actor must be a TunixActor or one of Tunix's own models, not {kind}")
    export = importlib.import_module(f"{package}.params").export_to_hf_state_dict
    graph = nnx.graphdef(actor)

    @jax.jit
    def convert(state: nnx.State) -> dict[str, Any]:
        module = nnx.merge(graph, state)
        tensors = export(module, module.config)
        tied = dataclasses.replace(model, tied_head="lm_head.weight" not in tensors)
        return {"params": assembly.from_state_dict(tied, tensors)}

    return convert
