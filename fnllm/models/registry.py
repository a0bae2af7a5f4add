"""The model families, by `model_type`. Each file in `families/` registers its own."""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from fnllm.errors import InputError
from fnllm.models import families, mtp
from fnllm.models.hf_config import HfConfig
from fnllm.models.spec import Model
from fnllm.models.weight_map import EMBEDDING, HEAD, ModelMap, decoder
from fnllm.models.weight_spec import Weights
from fnllm.validation import show


class Family(NamedTuple):
    """Maps a Hugging Face checkpoint to fnllm's layers. It holds no arithmetic of its own.

    Attributes:
      read_config: The model's structure. It raises `InputError` for what the layers cannot compute.
      weight_map: A `WeightSource` for each weight of an unsharded model.
      embedding_names: The name in the weight map, and then others that a checkpoint may have.
      head_name: The LM head's tensor.
      prefix: What transformers puts before the weight map's names, other than the heads'.
      config_type: The `model_type` whose config class gives the defaults, if not the family's own.
      aliases: For parts of names that a live model spells otherwise, the weight map's spelling.
      expert_layout: How a file holds experts: a tensor for each matrix; all in two tensors; or so,
        transposed, with the gate's and up's columns alternating.
    """

    read_config: Callable[[HfConfig], Model]
    weight_map: ModelMap = decoder()
    embedding_names: tuple[str, ...] = (EMBEDDING,)
    head_name: str = HEAD
    prefix: str = "model."
    config_type: str | None = None
    aliases: Mapping[str, str] = {}
    expert_layout: Literal["separate", "stacked", "interleaved"] = "separate"


PLUGINS = "fnllm.families"  # The entry points by which a package offers a `Family`.
_FAMILIES: dict[str, Family] = {}


def register_family(model_type: str, family: Family) -> None:
    """From now on, checkpoints with this `model_type` load as that family."""
    if not isinstance(family, Family):
        raise InputError(f"family must be a fnllm.Family, not {show(family)}")
    _FAMILIES[model_type] = family


def model_types() -> list[str]:
    _import_families()
    return sorted(_FAMILIES)


def get(model_type: str) -> Family:
    if model_type not in model_types():
        for plugin in importlib.metadata.entry_points(group=PLUGINS, name=model_type):
            register_family(model_type, plugin.load())
    if model_type not in _FAMILIES:
        known = ", ".join(model_types())
        raise InputError(f"model_type {model_type!r} is not supported; these are: {known}")
    return _FAMILIES[model_type]


def user_families() -> dict[str, Family]:
    """The registered families that are not built in, which a new process would lack."""

    def is_built_in(family: Family) -> bool:
        function = getattr(family.read_config, "func", family.read_config)  # Of a partial.
        return function.__module__.startswith(families.__name__)

    return {name: x for name, x in _FAMILIES.items() if not is_built_in(x)}


def weight_sources(model: Model) -> Weights:
    of_family, model = get(model.family).weight_map, model.unsharded
    is_head = isinstance(model, mtp.MtpHead)
    return mtp.weight_sources(model, of_family) if is_head else model.own(of_family(model.whole))


@functools.cache
def _import_families() -> None:
    users = dict(_FAMILIES)  # They replace fnllm's, whichever came first.
    for module in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{module.name}")
    _FAMILIES.update(users)
