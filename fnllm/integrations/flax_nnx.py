"""A Flax NNX module whose parameters are a model's weights."""

from collections.abc import Callable
from typing import Any, Self

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from fnllm.models import user_weights
from fnllm.models.checkpoint import hub, loader
from fnllm.models.lora import lora_params
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.training.logprobs import fused_loss, logprobs
from fnllm.training.rollout import Rollout, rollout

__all__ = ["CausalLM"]


class CausalLM(nnx.Module):
    """`rollout`, `logprobs` and `fused_loss` as methods, which share weights and options.

    The weights are `nnx.Param`s under `params`, and an adapter's are `nnx.LoRAParam`s under `lora`.
    `dtype`, `page_size` and `kernels` go to all three, which therefore agree bit for bit.
    """

    def __init__(
        self,
        model: Model,
        weights: Weights,
        *,
        adapter: lora_params.Tree | None = None,
        dtype: DTypeLike = "auto",
        page_size: int | None = None,
        kernels: str = "auto",
    ) -> None:
        weights = user_weights.checked(model, weights)
        if adapter is not None:
            lora_params.updates(model, adapter)  # Raises if it does not fit the model.
        self.model = model
        # Models of one shape are equal, so a jitted step could hand back another one's tokenizer.
        self.checkpoint = model.origin and model.origin.name
        self.dtype = loader.check_dtype("dtype", dtype)
        self.page_size, self.kernels = page_size, kernels
        self.params = nnx.data(jax.tree.map(nnx.Param, weights))
        self.lora = nnx.data(jax.tree.map(nnx.LoRAParam, adapter))

    @classmethod
    def from_pretrained(cls, name: hub.ModelName, **options: Any) -> Self:
        """With float32 master weights. The options are the constructor's."""
        return cls(*loader.load(name, "float32"), **options)

    @property
    def weights(self) -> Weights:
        """Plain arrays, as `fnllm.save` and `Engine.update_params` take them."""
        return _arrays(self.params)

    @property
    def adapter(self) -> lora_params.Tree | None:
        return _arrays(self.lora)

    def rollout(self, prompts: ArrayLike, seeds: ArrayLike, **options: Any) -> Rollout:
        return rollout(self.model, self.weights, prompts, seeds, **self._shared_options, **options)

    def logprobs(self, tokens: ArrayLike, mask: ArrayLike | None = None, **options: Any) -> Any:
        return logprobs(self.model, self.weights, tokens, mask, **self._shared_options, **options)

    def fused_loss(self, loss_fn: Callable[[Any], Any], *args: ArrayLike, **options: Any) -> Any:
        given = self.model, self.weights, *args
        return fused_loss(loss_fn, *given, **self._shared_options, **options)

    def without_adapter(self) -> Self:
        """The base model, as a KL term's reference. It shares this module's `Param`s."""
        base = nnx.clone(self, variables=False)
        base.lora = nnx.data(None)
        return base

    @property
    def _shared_options(self) -> dict[str, Any]:
        return {x: getattr(self, x) for x in ("adapter", "dtype", "page_size", "kernels")}


def _arrays(variables: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[...], variables, is_leaf=lambda x: isinstance(x, nnx.Variable))
