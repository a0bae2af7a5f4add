"""Routing and the sum over a token's experts in the persistent kernel: a task for each token."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnllm_kernels import lanes
from fnllm_kernels.experts.pallas import weighted_sum
from fnllm_kernels.experts.routing import ExpertChoice, Routing, choose
from fnllm_kernels.matmul.persistent import in_segments
from fnllm_kernels.persistent import sync
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import Buffer, Index, Operation, PerLayer


def route(
    routing: Routing,
    x: Buffer,
    router: PerLayer,
    bias: PerLayer | None,
    live: object,
    **vectors: PerLayer,
) -> ExpertChoice:
    route = RouteTokens(routing, in_segments(x, router), bias, vectors)
    return ExpertChoice(route.expert, route.weight)  # type: ignore[arg-type]


def align(expert: Buffer, live: object, held: int, experts: int) -> tuple[Buffer, None, None]:
    """No tokens are gathered. Each takes its experts alone, and keeps their outputs in its row."""
    return expert, None, None


def combine(
    outputs: Buffer, row: None, weight: Buffer, shared: Buffer | None, live: object
) -> Buffer:
    return CombineExperts(outputs, weight, shared).total


class RouteTokens(Operation):
    def __init__(
        self, routing: Routing, terms: Buffer, bias: PerLayer | None, vectors: dict[str, PerLayer]
    ) -> None:
        super().__init__(program := terms.program)
        self.routing, self.terms, self.bias = routing, terms, program.operand(bias)
        self.vectors = {name: program.operand(x) for name, x in vectors.items()}
        self.index = program.operand(np.arange(terms.shape[2], dtype=np.float32))
        self.expert = program.buffer(jnp.int32, routing.chosen)
        self.weight = program.buffer(jnp.float32, routing.chosen + 1)

    def tasks(self, block: Block) -> Index:
        return block.live

    def prepare(self, block: Block, token: Index) -> None:
        layout, (_, segments, outputs) = lanes.warp_layout(), self.terms.shape
        bias, index = (x and lanes.load(block[x], layout) for x in (self.bias, self.index))
        vectors = {name: lanes.load(block[x], layout) for name, x in self.vectors.items()}
        refs = [block.at(self.terms, token, i * outputs, outputs) for i in range(segments)]
        terms = sync.poll([sync.Read(x, layout) for x in refs], block.backend)

        def store_expert(nth: int, expert: Index) -> None:
            """Its weights are on their way while the next is being chosen."""
            block.at(self.expert, token)[nth] = expert

        logits = functools.reduce(jnp.add, terms)
        _, weights = choose(self.routing, logits, bias, index, store_expert, **vectors)
        for nth, weight in enumerate(weights):
            block.at(self.weight, token)[nth] = weight


class CombineExperts(Operation):
    """A task for each piece of each token."""

    def __init__(self, outputs: Buffer, weight: Buffer, shared: Buffer | None) -> None:
        super().__init__(program := outputs.program)
        self.outputs, self.weight, self.shared = outputs, weight, shared
        self.total = program.buffer(outputs.dtype, outputs.shape[2])
        self.piece = np.gcd(self.total.width, 512).item()

    def tasks(self, block: Block) -> Index:
        return block.live * (self.total.width // self.piece)

    def prepare(self, block: Block, task: Index) -> None:
        (_, chosen, width), layout = self.outputs.shape, lanes.row_layout(self.piece)
        token, first = lax.div(task * self.piece, width), lax.rem(task * self.piece, width)
        refs = [block.at(self.outputs, token, i * width + first, self.piece) for i in range(chosen)]
        refs += [block.at(self.shared, token, first, self.piece)] if self.shared else []
        scalars = [block.at(self.weight, token, i, 1) for i in range(len(refs))]
        weights = sync.poll([sync.Read(x) for x in scalars], block.backend)
        terms = sync.poll([sync.Read(x, layout) for x in refs], block.backend)
        total = weighted_sum([x.astype(jnp.float32) for x in terms], weights, block.backend)
        lanes.store(block.at(self.total, token, first, self.piece), total)
