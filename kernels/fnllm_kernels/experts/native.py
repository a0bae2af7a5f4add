"""Routing, the sort by expert, and the sum over a token's experts."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.experts.alignment import ABSENT, Alignment
from fnllm_kernels.experts.routing import ExpertChoice, Routing
from fnllm_kernels.matmul import Groups, matmul
from fnllm_kernels.native.control import Variable, loop, parallel, parallel_rows, when
from fnllm_kernels.native.functions import argmax, exp, max_of, sigmoid, sum_of
from fnllm_kernels.native.launch import check_shape, launch, live_count, shaped
from fnllm_kernels.native.refs import Ref, Slice, copy, fill, scratch, vectors
from fnllm_kernels.native.values import Value, fma, minimum, where


def route(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    bias: Float32[Array, " outputs"] | None,
    live: Int32[Array, ""] | None,
    logit_bias: Float[Array, " outputs"] | None = None,
    gains: Float[Array, " outputs"] | None = None,
) -> ExpertChoice:
    check_shape("bias", bias, (len(router),))
    logits = matmul(x, router, logit_bias, dtype=jnp.float32, live=live, backend=Backend.NATIVE)
    outputs = (
        shaped(np.int32, len(x), routing.chosen),
        shaped(np.float32, len(x), routing.chosen + 1),
    )
    inputs = logits, bias, gains, live_count(x, live)
    return ExpertChoice(*launch(_route, inputs, outputs, routing=routing))


def align(
    expert: Int32[Array, "tokens chosen"], live: Int32[Array, ""] | int, held: int, experts: int
) -> Alignment:
    """Tiles of one row need no padding, and the product joins those of one expert."""
    rows = shaped(np.int32, expert.size)
    outputs = rows, shaped(np.int32), rows, shaped(np.int32, *expert.shape)
    owner, count, token, row = launch(
        _sort_by_expert, (expert, jnp.int32(live)), outputs, held=held
    )
    return Alignment(Groups(owner, count, size=1, least=1), token, row)


def combine(
    outputs: Float[Array, "rows width"],
    row: Int32[Array, "tokens chosen"],
    weight: Float32[Array, "tokens chosen+1"],
    shared: Float[Array, "tokens width"] | None,
    live: Int32[Array, ""] | None,
) -> Float[Array, "tokens width"]:
    (tokens, chosen), width = row.shape, outputs.shape[1]
    check_shape("weight", weight, (tokens, chosen + 1))
    check_shape("shared", shared, (tokens, width))
    inputs = outputs, row, weight, shared, live_count(row, live)
    return launch(_combine, inputs, (shaped(outputs.dtype, tokens, width),))[0]


def _route(
    all_logits: Ref,
    bias: Ref | None,
    gains: Ref | None,
    live: Ref,
    expert: Ref,
    weight: Ref,
    *,
    routing: Routing,
) -> None:
    """As `routing.choose` does."""
    count, chosen = routing.experts, routing.chosen
    scores, keys = scratch(count), scratch(count)
    for token in parallel_rows(minimum(live[()], all_logits.length)):
        logits = all_logits.at(token)
        peak = max_of(count, logits.__getitem__)
        for i in vectors(count):
            scores[i] = sigmoid(logits[i]) if routing.sigmoid else exp(logits[i] - peak)
            keys[i] = logits[i] if bias is None else scores[i] + bias[i]
        if routing.kept_groups < routing.groups:
            _drop_worst_groups(routing, keys)
        picked = Variable(0.0)
        for rank in loop(chosen):
            expert[token, rank] = best = argmax(keys)
            keys[best], weight[token, rank] = -math.inf, scores[best]
            picked.value += scores[best]
        total = 1.0 if routing.sigmoid else sum_of(count, scores.__getitem__)
        total = picked.value + 1e-20 if routing.normalized else total
        for rank in loop(chosen):
            weight[token, rank] = weight[token, rank] / total * routing.gain
            if gains is not None:
                weight[token, rank] *= gains[expert[token, rank]]
        weight[token, chosen] = sigmoid(logits[count]) if routing.gates_shared else 1.0


def _drop_worst_groups(routing: Routing, keys: Ref) -> None:
    size = routing.experts // routing.groups
    worth, members = scratch(routing.groups), scratch(size)
    for group in loop(routing.groups):
        copy(members, keys.at(Slice(group * size, size)))
        best = argmax(members)
        first, members[best] = members[best], -math.inf
        worth[group] = first + max_of(size, members.__getitem__)
    for group in loop(routing.groups):
        ahead = Variable(0)
        for other in loop(routing.groups):
            tied_and_first = (worth[other] == worth[group]) & (other < group)
            ahead.value += where((worth[other] > worth[group]) | tied_and_first, 1, 0)
        with when(ahead.value >= routing.kept_groups):
            fill(keys.at(Slice(group * size, size)), -math.inf)


def _sort_by_expert(
    expert: Ref, live: Ref, owner: Ref, count: Ref, token_of_row: Ref, row: Ref, *, held: int
) -> None:
    """A counting sort, in one task."""
    parallel(1)
    next_row, total = scratch(held, dtype=np.int32), Variable(0)
    fill(next_row, 0)
    fill(token_of_row, 0)
    fill(row.view(np.int32, owner.length), ABSENT)

    def assignments() -> Iterator[tuple[Value, Value, Value]]:
        for token in loop(minimum(live[()], expert.length)):
            for rank in loop(expert.size(1)):
                with when((expert[token, rank] >= 0) & (expert[token, rank] < held)):
                    yield token, rank, expert[token, rank]

    for _, _, own in assignments():
        next_row[own] += 1
    for own in loop(held):
        next_row[own], total.value = total.value, total.value + next_row[own]
    count[()] = total.value
    for token, rank, own in assignments():
        row[token, rank] = place = next_row[own]
        owner[place], token_of_row[place], next_row[own] = own, token, place + 1


def _combine(outputs: Ref, row: Ref, weight: Ref, shared: Ref | None, live: Ref, out: Ref) -> None:
    chosen, total = row.size(1), scratch(out.size(1))

    def add(term: Ref, factor: Value) -> None:
        for i in vectors(total.length):
            total[i] = fma(term[i], factor, total[i])

    for token in parallel_rows(minimum(live[()], row.length)):
        fill(total, 0.0)
        for rank in loop(chosen):
            with when((row[token, rank] >= 0) & (row[token, rank] < outputs.length)):
                add(outputs.at(row[token, rank]), weight[token, rank])
        if shared is not None:
            add(shared.at(token), weight[token, chosen])
        copy(out.at(token), total)
