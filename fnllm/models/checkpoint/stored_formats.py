"""Decides which of a quantised checkpoint's matrices can be held as they are stored."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator

import jax

from fnllm.errors import InputError
from fnllm.models import registry
from fnllm.models.checkpoint import names
from fnllm.models.checkpoint.names import Tensors
from fnllm.models.checkpoint.quantization_config import QuantizationConfig
from fnllm.models.checkpoint.quantized_tensors import QuantizedTensor, format_of
from fnllm.models.spec import Model
from fnllm.models.weight_formats import WIDENED, StoredFormat
from fnllm.models.weight_map import WeightSource
from fnllm.models.weight_spec import WeightSpec, path_of

log = logging.getLogger("fnllm")

_ASKED_ABOUT = 8  # Of a weight's tensors, in a plan. The first experts stand for the rest.
# Configs name modules as the live model did, which may not be as its files do.
_NESTINGS = "model.", "language_model.model.", "model.language_model."


def of_config(model: Model, config: QuantizationConfig) -> Model:
    """The model with the `stored_formats` that its config implies. The files may differ."""
    head = registry.get(model.family).head_name

    def format(name: str, inputs: int) -> StoredFormat | None:
        module = name.removesuffix(".weight")
        live = ["lm_head"] * (name == head) + [x + module for x in _NESTINGS]
        scheme = config.scheme_of(names.stored_name(model, module), *live)
        if scheme and scheme.act_order:
            raise _act_order_error(name)
        return scheme and format_of(scheme, inputs, config.scale_dtype)

    held = []
    for path, spec, source in _weights(model):
        if spec.quantizable:
            first = itertools.islice(source.shapes, _ASKED_ABOUT)
            held.append((path, _common(spec, {format(x, spec.shape[-1]) for x in first})))
    return dataclasses.replace(model, stored_formats=tuple(x for x in held if x[1]))


def of_tensors(model: Model, tensors: Tensors, keep: bool) -> Model:
    """The model with the `stored_formats` of its checked tensors, if they are to be kept."""
    held, widened = [], []
    for path, spec, source in _weights(model):
        parts = [tensors[name] for name in source.shapes]
        quantized = [x for x in parts if isinstance(x, QuantizedTensor)]
        if quantized and source.transposed:
            raise InputError(
                f"tensor {quantized[0].name} is a quantised Conv1D, which is not supported"
            )
        if not (keep and quantized and spec.quantizable):
            continue
        for tensor in filter(QuantizedTensor.has_act_order, quantized):
            raise _act_order_error(tensor.name)
        if format := _common(spec, {getattr(x, "format", None) for x in parts}):
            held.append((path, format))
        else:
            widened.append(quantized[0].name)
    if widened:
        log.warning(
            "%d quantised matrices, such as %s, are widened as they load: their groups are no "
            "multiple of 32 inputs, or they are fused with a matrix of another format",
            len(widened),
            widened[0],
        )
    return dataclasses.replace(model, stored_formats=tuple(held))


def _weights(model: Model) -> Iterator[tuple[str, WeightSpec, WeightSource]]:
    sources = jax.tree.leaves(registry.weight_sources(model))
    for (keys, spec), source in zip(
        jax.tree.leaves_with_path(model.weight_specs), sources, strict=True
    ):
        yield path_of(keys), spec, source


def _common(spec: WeightSpec, formats: set[StoredFormat | None]) -> StoredFormat | None:
    """The format of all of a weight's tensors, if there is one that the kernels take."""
    format = formats.pop() if len(formats) == 1 else None
    return format if format and format.fits(spec.shape[-1]) else None


def _act_order_error(name: str) -> InputError:
    return InputError(
        f"{name} is quantised in activation order (desc_act, or actorder), which cannot be held "
        f"as it is stored; use quantization={WIDENED} to widen it, or int8 to round it again"
    )
