"""`forward` as a call per layer, for the CPU.

XLA's CPU backend compiles every layer anew, which takes seconds for each size of step. A call costs
microseconds there, so all layers of a kind can share one executable instead.
"""

import functools
from collections.abc import Callable
from typing import Any

from fnllm.device import compute
from fnllm.device.compute import Hidden
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models import forward as model
from fnllm.models.spec import Weights
from fnllm.runtime.aot import Executable
from fnllm.runtime.flat_buffer import FlatBuffer


class LayerwiseForward:
    """Stands in for the `Executable` of `compute.forward`."""

    def __init__(
        self,
        program: Callable[..., Executable],
        config: DeviceConfig,
        tokens: int,
        weights: Weights,
        device: DeviceState,
        batch: FlatBuffer,
    ) -> None:
        def begin(which: int, weights: Weights, device: DeviceState, packed: FlatBuffer) -> Any:
            device = compute.add_pages(device, packed.unpack())
            work = compute.work_for(which, device, packed.unpack(), tokens)
            stream, context = compute.begin(config, which, weights, device, work, tokens)
            # The arena travels in the stream. The rest was donated too, and must come back.
            return device._replace(arena=None), work.runs, stream, context  # type: ignore[arg-type]

        self._programs: dict[Any, Executable] = {}
        self._models = []
        for which, placement in reversed(list(enumerate(config.placements))):
            first = program(functools.partial(begin, which), weights, device, batch, donate=1)
            rest, runs, stream, context = first.traced.out_info
            stack, layers = model.stack(placement, config.backend), []
            for (kind, place), own in zip(
                stack, compute.weights_of(which, weights)["layers"], strict=True
            ):
                if (which, kind) not in self._programs:
                    layer = functools.partial(compute.layer, placement, kind)
                    args = own, place, device.tables[kind.pool], context, stream
                    self._programs[which, kind] = program(layer, *args, donate=4)
                layers.append((self._programs[which, kind], place, kind.pool))
            self._programs[which] = first
            self._models.append((which, layers))
        self._end = program(functools.partial(compute.end, config), weights, rest, runs, stream)

    def compile(self) -> None:
        for program in *self._programs.values(), self._end:
            program.compile()

    def __call__(
        self, weights: Weights, device: DeviceState, batch: FlatBuffer
    ) -> tuple[DeviceState, Hidden, Hidden]:
        for which, layers in self._models:
            rest, runs, stream, context = self._programs[which](weights, device, batch)
            own_weights = compute.weights_of(which, weights)["layers"]
            for (layer, place, pool), own in zip(layers, own_weights, strict=True):
                stream = layer(own, place, rest.tables[pool], context, stream)
            device = rest._replace(arena=stream.arena)
        last, every = self._end(weights, rest, runs, stream)
        return device, last, every
