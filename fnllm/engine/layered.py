"""`forward` as a call per layer, for the CPU.

XLA's CPU backend compiles every layer anew, which takes seconds for each size of step. A call costs
microseconds there, so all layers of a kind can share one executable instead.
"""

import functools
from collections.abc import Callable
from typing import Any

from fnllm.device import compute
from fnllm.device.compute import Hidden
from fnllm.device.state import Device, DeviceConfig
from fnllm.engine.packing import Packed
from fnllm.engine.program import Program
from fnllm.models import forward as model
from fnllm.models.spec import Weights


class LayeredForward:
    """Stands in for the `Program` of `compute.forward`."""

    def __init__(
        self,
        program: Callable[..., Program],
        config: DeviceConfig,
        tokens: int,
        weights: Weights,
        device: Device,
        batch: Packed,
    ) -> None:
        def begin(weights: Weights, device: Device, batch: Packed) -> Any:
            tables, runs, stream, context = compute.begin(
                config, weights, device, batch.unpack(), tokens
            )
            # The arena travels in the stream. The rest was donated too, and must come back.
            return device._replace(arena=None, tables=tables), runs, stream, context  # type: ignore[arg-type]

        self._begin = program(begin, weights, device, batch, donate=1)
        _, runs, stream, context = self._begin.traced.out_info
        self._end = program(functools.partial(compute.end, config), weights, runs, stream)
        self._kinds: dict[model.Kind, Program] = {}
        self._layers = []
        stack = model.stack(config.placements[0], config.backend)
        for (kind, place), own in zip(stack, weights["layers"], strict=True):
            if kind not in self._kinds:
                args = own, place, device.tables[kind.pool], context, stream
                self._kinds[kind] = program(functools.partial(model.layer, kind), *args, donate=4)
            self._layers.append((self._kinds[kind], place, kind.pool))

    def compile(self) -> None:
        for program in self._begin, *self._kinds.values(), self._end:
            program.compile()

    def __call__(
        self, weights: Weights, device: Device, batch: Packed
    ) -> tuple[Device, Hidden, Hidden]:
        device, runs, stream, context = self._begin(weights, device, batch)
        for (layer, place, pool), own in zip(self._layers, weights["layers"], strict=True):
            stream = layer(own, place, device.tables[pool], context, stream)
        return device._replace(arena=stream.arena), *self._end(weights, runs, stream)
