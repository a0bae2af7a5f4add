"""A `rollout_func` for TRL's `GRPOTrainer`, which samples from an Engine."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import torch
from accelerate.utils import is_peft_model
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from trl import GRPOTrainer

from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.integrations.completions import require_finished
from fnllm.integrations.engine_defaults import ADAPTER, default_options
from fnllm.models.checkpoint import assembly, loader
from fnllm.models.lora import lora_params
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.option_models import with_changes
from fnllm.sampling.params import SamplingParams
from fnllm.validation import show

__all__ = ["TrlRollout"]

# transformers' names for the fields of `SamplingParams`.
_FIELDS = {
    **{x: x for x in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}


class TrlRollout:
    """Give it as `rollout_func=`. The keywords are the Engine's options.

    Each call copies the trainer's weights, or only its adapter if it trains one with PEFT.

    Attributes:
      engine: None until the first call, which starts it from the trainer's model and tokenizer.
    """

    def __init__(self, **engine_options: Any) -> None:
        self.engine: Engine | None = None
        self._policy: torch.nn.Module | None = None
        self._engine_options, self._resources = engine_options, contextlib.ExitStack()

    def __call__(self, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        """One completion for each prompt. The trainer has already repeated the prompts."""
        _check_supported(trainer)
        params = _sampling_params(trainer.generation_kwargs)
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        if images:
            raise InputError("the prompts have images, and fnllm reads only text")
        policy = trainer.accelerator.unwrap_model(trainer.model)
        engine = self._updated_engine(policy, trainer.processing_class)
        # The trainer seeds this generator for each process, and saves it in its checkpoints.
        seeds = torch.randint(2**53, (len(prompts),)).tolist()
        outs = engine.generate(
            prompt_ids,
            [with_changes(params, seed=x) for x in seeds],
            adapter=ADAPTER if is_peft_model(policy) else None,
            progress=False,
        )
        require_finished(outs, params.max_tokens)
        return {
            "prompt_ids": [x.prompt_token_ids for x in outs],
            "completion_ids": [x.token_ids for x in outs],
            "logprobs": [x.logprobs for x in outs],
        }

    def close(self) -> None:
        """Frees the Engine. A later call starts another."""
        self.engine = self._policy = None
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _updated_engine(self, policy: Any, tokenizer: Any) -> Engine:
        """Always copies, since loading a checkpoint changes the weights and not the step."""
        if policy is not self._policy:
            self.close()
        if self.engine is None:
            self.engine, self._policy = self._start(policy, tokenizer), policy
        elif _trains_base(policy):
            self.engine.update_params(_weights(self._model, _base(policy)))
        if is_peft_model(policy):
            self.engine.update_params(_adapter(self._model, policy), adapter=ADAPTER)
        return self.engine

    def _start(self, policy: Any, tokenizer: Any) -> Engine:
        """The config comes from memory, because it may differ from the checkpoint's."""
        base = _base(policy)
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        base.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        is_tied = base.get_input_embeddings().weight is base.get_output_embeddings().weight
        self._model = dataclasses.replace(loader.read_model(folder), tied_head=is_tied)
        options = default_options(_adapter(self._model, policy) if is_peft_model(policy) else None)
        weights = _weights(self._model, base)
        engine = Engine(folder, weights=weights, **options | self._engine_options)
        return self._resources.enter_context(engine)


def _check_supported(trainer: GRPOTrainer) -> None:
    if trainer.use_vllm:
        raise InputError("use_vllm would start a second sampler; set use_vllm=False")
    if trainer.args.vllm_structured_outputs_regex is not None:
        raise InputError("vllm_structured_outputs_regex is not supported by fnllm's rollout_func")
    if trainer.tools or trainer.environment_factories:
        raise InputError(
            "tools and environment_factory are not supported: "
            "TRL would sample their later turns with transformers"
        )
    if trainer._dist.is_fsdp or trainer._dist.is_zero3 or trainer._tp_size > 1:
        raise InputError(
            "FSDP, ZeRO-3 and tensor parallelism are not supported: "
            "each process must hold all the weights"
        )


def _sampling_params(generation_kwargs: Mapping[str, Any]) -> SamplingParams:
    """`generation_kwargs` has all that the trainer would give to transformers' `generate`."""
    given = {name: x for name, x in generation_kwargs.items() if x is not None}
    for name in "pad_token_id", "bos_token_id":  # They serve only to pad, or start, a prompt.
        given.pop(name, None)
    fields = {ours: given.pop(theirs) for theirs, ours in _FIELDS.items() if theirs in given}
    if not given.pop("do_sample", False):
        fields["temperature"] = 0.0
    eos = np.ravel(given.pop("eos_token_id", [])).tolist()
    # As in transformers, EOS alone is no bad word.
    words = [x for x in given.pop("bad_words_ids", ()) if x not in [[y] for y in eos]]
    fields["bad_words_ids"] = words + [[x] for x in given.pop("suppress_tokens", ())] or None
    for name, value in given.items():
        raise InputError(f"the generation option {name}={show(value)} is not supported by fnllm")
    stops: dict[str, Any] = {"ignore_eos": True, "stop_token_ids": eos}
    return SamplingParams(logprobs_mode="processed_logprobs", **stops, **fields)


def _base(policy: Any) -> PreTrainedModel:
    return policy.get_base_model() if is_peft_model(policy) else policy


def _trains_base(policy: torch.nn.Module) -> bool:
    return any(x.requires_grad for name, x in policy.named_parameters() if ".lora_" not in name)


def _weights(model: Model, module: PreTrainedModel) -> Weights:
    """Without any adapter. On a CPU, most are views of the trainer's tensors."""
    tensors = {
        name.replace(".base_layer.", "."): x.cpu()
        for name, x in module.state_dict().items()
        if ".lora_" not in name
    }
    saved = revert_weight_conversion(module, tensors)
    return assembly.from_state_dict(model, {name: _to_numpy(x) for name, x in saved.items()})


def _adapter(model: Model, policy: Any) -> lora_params.Tree:
    """Through PEFT's files, whose reader applies the scales and refuses what it cannot compute."""
    if len(policy.active_adapters) != 1:
        raise InputError(f"one adapter must be active, not {show(policy.active_adapters)}")
    [name] = policy.active_adapters
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
        return lora_params.load_adapter(Path(folder, "" if name == "default" else name), model)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()
