"""The hooks of `rollout` and `logprobs`, whose arrays and inputs may be traced."""

from typing import Any, NamedTuple

from fnllm.errors import InputError
from fnllm.models import hooks
from fnllm.models.hooks import HookArrays, HookSpec
from fnllm.models.spec import Model
from fnllm.validation import show


class BatchHooks(NamedTuple):
    specs: tuple[HookSpec, ...]
    arrays: tuple[HookArrays, ...]  # With one input for the batch, or one for each row.

    def edits(self) -> "BatchHooks":
        own = [i for i, x in enumerate(self.specs) if x.edits]
        return BatchHooks(tuple(self.specs[i] for i in own), tuple(self.arrays[i] for i in own))


def checked(model: Model, given: object, inputs: Any, batch: int) -> BatchHooks:
    """It leaves out the hooks that an input of None turns off."""
    traced = hooks.trace_hooks(model, given, differentiable=True)
    inputs = {} if inputs is None else inputs
    hooks.refuse_unknown_inputs([x for x, _ in traced], inputs)
    specs, arrays = [], []
    for spec, own in traced:
        if spec.name in inputs:
            if inputs[spec.name] is None:
                continue
            x = hooks.as_input(spec.name, inputs[spec.name])
            if x.shape not in (shapes := (spec.input_shape, (batch, *spec.input_shape))):
                wanted = f"{shapes[0]} or {shapes[1]}, not {x.shape}"
                raise InputError(f"the input of hook {show(spec.name)} must have shape {wanted}")
            own = own._replace(input=x.reshape(-1, spec.input_size))
        specs.append(spec)
        arrays.append(own)
    return BatchHooks(tuple(specs), tuple(arrays))


def differ_by_row(arrays: tuple[HookArrays, ...]) -> bool:
    """Whether rows with the same tokens may have other states, or other derivatives."""
    return any(len(x.input) > 1 for x in arrays)
