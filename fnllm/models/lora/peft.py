"""Reads the two files of a PEFT LoRA adapter, and refuses what plain LoRA would get wrong."""

import collections
import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from fnllm.arrays import HostOrDevice
from fnllm.errors import InputError, error_context
from fnllm.models import registry
from fnllm.models.checkpoint import hub, names, tensors
from fnllm.models.checkpoint.tensors import FileTensor
from fnllm.models.lora import saved_weights
from fnllm.models.spec import Model
from fnllm.models.weight_map import TOWERS
from fnllm.validation import JsonObject, boolean, integer, number, show

CONFIG, WEIGHTS = hub.ADAPTER_CONFIG, hub.ADAPTER_WEIGHTS

# A trainer's own state dict also has the adapter's name in each key, as in `lora_A.default.weight`.
_HALF = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.([^.]+))?\.weight")
_PREFIXES = re.compile(r"^(base_model\.|model\.|language_model\.)+")
# transformers calls two of Kimi Linear's modules otherwise than its checkpoint does.
_RENAMED = {
    ".block_sparse_moe.shared_experts.": ".mlp.shared_experts.",
    ".self_attn.f_a_proj": ".self_attn.forget_gate.f_a_proj",
}
_TASKS = "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"  # The others bring a head.

# These describe the adapter or its training. PEFT adds a field for each new variant of LoRA, so
# any that is neither here nor in `PeftConfig` must be off.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("ensure_weight_tying", "fan_in_fan_out"),
}
# The others, such as PiSSA and OLoRA, subtract their starting point from the base weights.
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal", "nora", "mica"

_rank, _alpha = integer(1), number(-1e30, 1e30)


class LoraUpdate(NamedTuple):
    """Adds `b @ a` to one of the checkpoint's matrices. `b` includes the scale."""

    a: Float[HostOrDevice, "rank inputs"]
    b: Float[HostOrDevice, "outputs rank"]


@dataclasses.dataclass(frozen=True)
class PeftConfig:
    """The fields that decide each module's update, with PEFT's names and defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: dict[str, float] = dataclasses.field(default_factory=dict)
    target_modules: list[str] | str = ".*"
    exclude_modules: list[str] | str = ""
    layers_to_transform: list[int] | int = dataclasses.field(default_factory=list)
    layers_pattern: list[str] | str = ""
    modules_to_save: list[str] = dataclasses.field(default_factory=list)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _rank("r", _first_match(self.rank_pattern, module, self.r))
        alpha = _alpha("lora_alpha", _first_match(self.alpha_pattern, module, self.lora_alpha))
        return rank, alpha / (rank**0.5 if boolean("use_rslora", self.use_rslora) else rank)

    def selects(self, module: str) -> bool:
        targets, layers = self.target_modules, np.ravel(self.layers_to_transform).tolist()
        if matches(self.exclude_modules, module):
            return False
        if layers and not isinstance(targets, str) and module not in targets:
            stack = "|".join(np.ravel(self.layers_pattern or "[^.]+"))
            match = re.search(rf"(?:^|\.)(?:{stack})\.(?P<layer>\d+)\.", module)
            if not match or int(match["layer"]) not in layers:
                return False
        return targets == "all-linear" or matches(targets, module)


def read_config(folder: Path) -> PeftConfig:
    if not (folder / CONFIG).exists() and (folder / hub.CONFIG).exists():
        raise InputError(
            f"it holds a model, not an adapter, as it has {hub.CONFIG} and no {CONFIG}; "
            "give it as the model, with no adapter"
        )
    stated = {key: x for key, x in hub.read_json(folder / CONFIG).items() if x is not None}
    known = {field.name for field in dataclasses.fields(PeftConfig)}
    if (kind := stated.pop("peft_type", None)) != "LORA":
        raise InputError(f"peft_type {show(kind)} is not supported, only 'LORA'")
    if (task := stated.pop("task_type", "CAUSAL_LM")) not in _TASKS:
        raise InputError(f"task_type {show(task)} is not supported, only {', '.join(_TASKS)}")
    if (bias := stated.pop("bias", "none")) != "none":
        raise InputError(f"bias {show(bias)} is not supported, only 'none'")
    if (init := stated.pop("init_lora_weights", True)) not in _PLAIN_INITS:
        raise InputError(
            f"init_lora_weights {show(init)} is not supported, as it may change the base weights; "
            "convert the adapter to plain LoRA with PEFT"
        )
    for key, value in stated.items():
        if value and key not in known | _HARMLESS:
            raise InputError(f"{key} is not supported, and {CONFIG} sets it to {show(value)}")
    return PeftConfig(**{key: stated[key] for key in known & stated.keys()})


def read_updates(
    folder: Path,
    config: PeftConfig,
    model: Model,
    shapes: dict[str, tuple[int, ...]],
    dtype: DTypeLike,
) -> dict[str, LoraUpdate]:
    """The updates, by the name in `shapes` of the matrix that each adds to."""
    updates, known = {}, {module_of(matrix): matrix for matrix in shapes}
    family = registry.get(model.family)
    modules, whole = _read_tensors(folder)
    for module, halves in modules.items():
        name = names.short_name(family, f"{_PREFIXES.sub('', module)}.weight")
        if name.startswith(model.unused_tensors):
            continue
        if not (matrix := known.get(module_of(name))):
            raise InputError(
                f"{module} is not a linear module that takes an adapter in this model; "
                "routers, routed experts, kv_b_proj and the head take none, "
                f"so {saved_weights.REMEDY}"
            )
        if matrix in updates:
            raise InputError(f"{module} is stored twice, with different prefixes")
        with error_context(CONFIG):
            selected, (rank, scale) = config.selects(module), config.rank_and_scale(module)
        if not selected:
            raise InputError(f"{module} has tensors, but {CONFIG} does not target it")
        outputs, inputs = shapes[matrix]
        a = _convert(f"{module}.lora_A", halves.get("A"), (rank, inputs), 1, dtype)
        b = _convert(f"{module}.lora_B", halves.get("B"), (outputs, rank), scale, dtype)
        updates[matrix] = LoraUpdate(a, b)
    with error_context(CONFIG):
        saved = list(map(saved_weights.module_of, whole))
        for end in config.modules_to_save:
            if not any(x.endswith(end) or f".{end}." in x for x in saved):
                cause = "is not supported unless the file has an unchanged copy of that module"
                raise InputError(f"modules_to_save {show(end)} {cause}")
    if whole:
        saved_weights.require_unchanged(model, whole)
    if not updates:
        raise InputError(f"{WEIGHTS} has no LoRA tensors for a text model")
    return updates


def module_of(matrix: str) -> str:
    """The name in transformers of the module that has one of a checkpoint's matrices."""
    for stored, name in _RENAMED.items():
        matrix = matrix.replace(stored, name)
    return matrix.removesuffix(".weight")


def _read_tensors(folder: Path) -> tuple[dict[str, dict[str, np.ndarray]], dict[str, FileTensor]]:
    """For each module's name in PEFT, its tensors "A" and "B"; and the weights that are whole."""
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise InputError("adapter_model.bin is a pickle; save it with safe_serialization=True")
    with error_context(f"cannot read {WEIGHTS}"):
        stored = {x.name: x for x in tensors.in_file(folder / WEIGHTS)}
    modules: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    whole, adapter_names = {}, set()
    for name, tensor in stored.items():
        if _PREFIXES.sub("", name).startswith(TOWERS):
            continue
        if tensor.dtype not in tensors.FLOATS:
            raise InputError(
                f"tensor {name} is {tensor.dtype}: quantised adapters are not supported"
            )
        if ".lora_" not in name:
            whole[name] = tensor
            continue
        if not (half := _HALF.fullmatch(name)):
            cause = "is not the lora_A or lora_B of a linear module"
            raise InputError(f"tensor {name} {cause}; {saved_weights.REMEDY}")
        adapter_names.add(half[3] or "default")
        if len(adapter_names) > 1:
            remedy = "save one with save_pretrained(selected_adapters=[name])"
            raise InputError(
                f"{WEIGHTS} holds the adapters {show(sorted(adapter_names))}; {remedy}"
            )
        if half[2] in modules[half[1]]:
            raise InputError(f"{half[1]} is stored twice, with different prefixes")
        with error_context(f"cannot read {WEIGHTS}"):
            modules[half[1]][half[2]] = tensor.read()
    return modules, whole


def _convert(
    name: str, half: np.ndarray | None, shape: tuple[int, int], scale: float, dtype: DTypeLike
) -> np.ndarray:
    if half is None:
        raise InputError(f"{name} is missing")
    if half.shape != shape:
        raise InputError(f"{name} has shape {half.shape}, but the model and {CONFIG} imply {shape}")
    return rounded(name, half, dtype, scale)


def rounded(name: str, half: np.ndarray, dtype: DTypeLike, scale: float = 1) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return finite(name, (half.astype(np.float32) * scale).astype(dtype))


def finite(name: str, tensor: np.ndarray) -> np.ndarray:
    """The kernels multiply other slots' tensors by zero, which would spread a NaN to them."""
    if not np.isfinite(tensor).all():
        raise InputError(f"{name} has values that are not finite in {tensor.dtype}")
    return tensor


def _first_match(patterns: JsonObject, module: str, default: Any) -> Any:
    values = (x for key, x in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(values, default)


def matches(modules: list[str] | str, module: str) -> bool:
    """A string is a regular expression for a whole name, and a list holds the ends of names."""
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in modules)
