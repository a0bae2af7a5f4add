"""Tensors that hold all of a block's experts. Weight maps name each expert's matrices apart."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(_bias)?")
_SEPARATE = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


class Place(NamedTuple):
    """Where one expert's matrix or bias lies in a stacked tensor."""

    expert: int
    rows: slice
    transposed: bool  # Whether the stacked tensor is [experts, inputs, outputs].


def parts(
    name: str, shape: tuple[int, ...], interleaved: bool, transposed: bool
) -> Iterator[tuple[str, Place]]:
    """The names and places of a tensor's parts, or nothing if it is not a stack.

    With `interleaved`, as in gpt-oss, the gate's outputs alternate with the up projection's.
    """
    match = _STACKED.fullmatch(name)
    if not match or len(shape) != (2 if match[3] else 3):
        return
    block, modules, kind = match[1], match[2].split("_"), "bias" if match[3] else "weight"
    transposed, count = transposed and kind == "weight", len(modules)
    outputs = shape[1 + transposed]
    for expert, (i, module) in itertools.product(range(shape[0]), enumerate(modules)):
        in_order = slice(i * outputs // count, (i + 1) * outputs // count)
        rows = slice(i, None, count) if interleaved else in_order
        yield f"{block}.{expert}.{module}_proj.{kind}", Place(expert, rows, transposed)


def stacks(shapes: dict[str, tuple[int, ...]], interleaved: bool) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the stacked tensors whose `parts` are among these."""
    stacked = {}
    for match in filter(None, map(_SEPARATE.fullmatch, shapes)):  # The last expert comes last.
        block, expert, module, kind = match.groups()
        module = (
            "gate_up" if module != "down" and f"{block}.0.gate_proj.{kind}" in shapes else module
        )
        outputs, *inputs = shapes[match.string]
        matrix = outputs * len(module.split("_")), *inputs
        name = f"{block}.{module}_proj{'_bias' * (kind == 'bias')}"
        stacked[name] = int(expert) + 1, *(matrix[::-1] if interleaved else matrix)
    return stacked
