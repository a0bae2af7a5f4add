"""The sampler. A task takes one row, and finds its thresholds by bisection."""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, PyTree

from fnllm_kernels.native.control import Variable, loop, parallel, when, while_loop
from fnllm_kernels.native.functions import Term, argmax, exp, log, log1p, max_of, sum_of
from fnllm_kernels.native.launch import check_shape, launch, live_count, shaped
from fnllm_kernels.native.refs import Ref, choose, copy, fill, scratch, vectors
from fnllm_kernels.native.values import (
    Index,
    Value,
    clip,
    full,
    iota,
    maximum,
    minimum,
    where,
)
from fnllm_kernels.sampler.spec import (
    BLOCK,
    HOPELESS,
    INFINITY_BITS,
    Logits,
    SamplePositions,
    SamplingTensors,
    TokenCounts,
    TokenLogprobs,
)
from fnllm_kernels.threefry import threefry

Column = Float32[Array, " n"]


def sample(
    logits: Logits,
    changed: Logits | None,
    rules: SamplingTensors,
    seen: TokenCounts,
    samples: SamplePositions,
    top: int,
) -> TokenLogprobs:
    (n, vocab), rows = logits.shape, len(seen)
    check_shape("changed", changed, logits.shape)
    check_shape("seen", seen, (max(rows, 1), vocab))
    check_shape("seed", rules.seed, (rows, 2))
    check_shape("bias", rules.bias, rules.bias_ids.shape)
    if any(len(x) != rows for x in rules) or any(len(x) != n for x in samples):
        raise ValueError(
            f"Each of {n} rows of logits needs a sample, and each of {rows} its rules."
        )
    return launch(_sample, (logits, changed, rules, seen, samples), (_results(logits, top),))[0]


def token_logprobs(
    logits: Logits, token: Int32[Array, " n"] | None, top: int, live: Int32[Array, ""] | None
) -> TokenLogprobs:
    check_shape("token", token, (len(logits),))
    inputs = logits, token, live_count(logits, live)
    return launch(_token_logprobs, inputs, (_results(logits, top),))[0]


def apply_temperature(logits: Logits, temperature: Column) -> Logits:
    check_shape("temperature", temperature, (len(logits),))
    return launch(_apply_temperature, (logits, temperature), (shaped("f4", *logits.shape),))[0]


def kept_by_truncation(logits: Logits, rules: SamplingTensors) -> Bool[Array, "n vocab"]:
    columns = rules.temperature, rules.top_k, rules.top_p, rules.log_min_p
    for column in columns:
        check_shape("a rule", column, (len(logits),))
    return launch(_truncate_rows, (logits, columns), (shaped("f4", *logits.shape),))[0] > -math.inf


def log_sum_exp(logits: Logits) -> Column:
    return launch(_log_sum_exp_of_rows, (logits,), (shaped("f4", len(logits)),))[0]


def _results(logits: Logits, top: int) -> TokenLogprobs:
    n, vocab = logits.shape
    if vocab % BLOCK or not vocab:
        raise ValueError(f"The vocabulary must be a multiple of {BLOCK}, not {vocab}.")
    shapes = ("i4", n), ("f4", n), ("i4", n, top), ("f4", n, top), (bool, n)
    return TokenLogprobs._make(shaped(*x) for x in shapes)


def _token_logprobs(logits: Ref, token: Ref | None, live: Ref, out: PyTree[Ref]) -> None:
    [i] = parallel(logits.length)
    _clear(out, i)
    with when(i < live[()]):
        row = logits.at(i)
        _report(out, i, row, argmax(row) if token is None else clip(token[i], 0, row.length - 1))


def _log_sum_exp_of_rows(logits: Ref, out: Ref) -> None:
    [i] = parallel(logits.length)
    out[i] = _log_sum_exp(logits.at(i))


def _apply_temperature(logits: Ref, temperature: Ref, out: Ref) -> None:
    [i] = parallel(logits.length)
    row, divisor = logits.at(i), temperature[i]
    peak = _peak(row)
    for j in vectors(row.length):
        out[i, j] = where(divisor == 1, row[j], (row[j] - peak) / divisor)


def _sample(
    logits: Ref,
    changed: Ref | None,
    all_rules: PyTree[Ref],
    seen: Ref,
    samples: PyTree[Ref],
    out: PyTree[Ref],
) -> None:
    [i], vocab = parallel(logits.length), logits.size(1)
    row, position = clip(samples.row[i], 0, seen.length - 1), samples.position[i]
    rules: PyTree = SamplingTensors._make(
        x[row] if len(x.shape) == 1 else x.at(row) for x in all_rules
    )
    _clear(out, i)
    with when(position >= 0):
        adjusted, kept = scratch(vocab), scratch(vocab)
        copy(adjusted, (changed or logits).at(i))
        _adjust(adjusted, rules, seen.at(row), samples.drafted.at(i), position)
        token = Variable(argmax(adjusted))
        peak, has_nan = adjusted[token.value], Variable(False)
        for j in vectors(vocab):
            has_nan.value |= (adjusted[j] != adjusted[j]).any()
        with when(rules.temperature == 0):
            fill(kept, -math.inf)
            kept[token.value] = 0.0
        with when(rules.temperature != 0):
            cuts = rules.top_k, rules.top_p, rules.log_min_p
            _truncate(kept, adjusted, peak, rules.temperature, *cuts)
            token.value = _draw(kept, rules.seed, position)
        with when((rules.processed != 0) & (rules.temperature == 1)):  # As `spec.unless_neutral`.
            for j in vectors(vocab):
                kept[j] = where(kept[j] > -math.inf, adjusted[j], kept[j])
        _report(out, i, choose(rules.processed != 0, kept, logits.at(i)), token.value)
        out.finite[i] &= _is_finite(peak) & ~has_nan.value


def _truncate_rows(logits: Ref, rules: tuple[Ref, ...], out: Ref) -> None:
    [i] = parallel(logits.length)
    _truncate(out.at(i), logits.at(i), _peak(logits.at(i)), *(x[i] for x in rules))


def _truncate(
    out: Ref, x: Ref, peak: Value, temperature: Value, top_k: Value, top_p: Value, log_min_p: Value
) -> None:
    """The scaled logits, with -inf for the tokens that have no chance."""
    for j in vectors(x.length):
        out[j] = (x[j] - peak) / temperature
    floor = maximum(cutoff(out, top_k, top_p), log_min_p)
    for j in vectors(x.length):
        out[j] = where(out[j] >= floor, out[j], -math.inf)


def _adjust(x: Ref, rules: PyTree[Value | Ref], seen: Ref, drafted: Ref, position: Value) -> None:
    """The logit bias, `min_tokens`, and then the penalties as `spec.penalize` has them."""
    for place, token in _listed(rules.bias_ids, x.length):
        x[token] += rules.bias[place]
    with when(position < rules.min_length):
        for _, token in _listed(rules.stop_ids, x.length):
            x[token] = -math.inf
    repetition, frequency = rules.repetition_penalty, rules.frequency_penalty
    with when((repetition != 1) | (frequency != 0) | (rules.presence_penalty != 0)):
        counts = scratch(x.size(0), dtype=np.int32)
        copy(counts, seen)
        for _, token in _listed(drafted, x.length):
            counts[token] += 2
        for j in vectors(x.length):
            generated, repeated = (
                counts[j] >> 1,
                where(x[j] > 0, x[j] / repetition, x[j] * repetition),
            )
            y = where(counts[j] > 0, repeated, x[j]) - frequency * generated.astype(np.float32)
            x[j] = y - where(generated > 0, rules.presence_penalty, 0.0)


def _listed(ids: Ref, vocab: Index) -> Iterator[tuple[Value, Value]]:
    """A loop over the places and ids of a padded list."""
    for place in loop(ids.length):
        with when((ids[place] >= 0) & (ids[place] < vocab)):
            yield place, ids[place]


def cutoff(logits: Ref, top_k: Value, top_p: Value) -> Value:
    """As the portable `cutoff`."""
    floor, mass = Variable(-math.inf), scratch(logits.size(0))
    with when(top_k > 0):
        floor.value = _search(logits, lambda j: full(j.lanes, 1.0), top_k.astype(np.float32))
    with when(top_p < 1):
        for j in vectors(logits.length):
            mass[j] = where(logits[j] >= floor.value, exp(logits[j]), 0.0)
        goal = top_p * sum_of(mass.length, mass.__getitem__)
        floor.value = maximum(floor.value, _search(logits, mass.__getitem__, goal))
    return floor.value


def _search(logits: Ref, weight: Term, goal: Value) -> Value:
    """The highest threshold that keeps `goal` of the weight, or -inf if none does."""
    low, high = Variable(0), Variable(INFINITY_BITS)

    def threshold(bits: Value) -> Value:  # Non-negative floats are ordered as their bits are.
        return -bits.astype(np.int32).view(np.float32)

    with while_loop(lambda: low.value < high.value):
        middle = (low.value + high.value) // 2
        kept = sum_of(
            logits.length, lambda j: where(logits[j] >= threshold(middle), weight(j), 0.0)
        )
        low.value = where(kept >= goal, low.value, middle + 1)
        high.value = where(kept >= goal, middle, high.value)
    return threshold(high.value)


def _draw(logits: Ref, seed: Ref, position: Value) -> Value:
    """The best token after Gumbel noise, which is drawn only where a token can win."""
    scores = scratch(logits.size(0))
    for j in vectors(logits.length):
        scores[j] = -math.inf
        with when((logits[j] >= HOPELESS).any()):
            ids = (iota(j.lanes) + j.start).view(np.uint32)
            bits, _ = threefry([seed[0], seed[1]], position.astype(np.uint32), ids)
            uniform = minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            scores[j] = logits[j] - log(-log1p(-uniform))
    return argmax(scores)


def _report(out: PyTree[Ref], i: Value, logits: Ref, token: Value) -> None:
    total, ids, values = _log_sum_exp(logits), out.top_ids.at(i), out.top_logprobs.at(i)
    out.token[i], out.logprob[i], out.finite[i] = token, logits[token] - total, _is_finite(total)
    if ids.size(0):
        _find_largest(logits, ids, values)
        for j in vectors(values.length):
            values[j] -= total


def _clear(out: PyTree[Ref], i: Value) -> None:
    out.token[i], out.logprob[i], out.finite[i] = 0, 0.0, False
    fill(out.top_ids.at(i), 0)
    fill(out.top_logprobs.at(i), -math.inf)


def _find_largest(logits: Ref, ids: Ref, values: Ref) -> None:
    """An insertion sort into `values`, which start as -inf. Few logits beat the last of them."""
    last = values.size(0) - 1

    def insert(token: Value, x: Value) -> None:
        place = Variable(last)
        with while_loop(lambda: (place.value > 0) & (x > values[maximum(place.value - 1, 0)])):
            values[place.value], ids[place.value] = values[place.value - 1], ids[place.value - 1]
            place.value -= 1
        values[place.value], ids[place.value] = x, token

    for j in vectors(logits.length):
        with when((logits[j] > values[last]).any()):
            for token in loop(j.start, j.start + j.size):
                with when(logits[token] > values[last]):
                    insert(token, logits[token])


def _peak(logits: Ref) -> Value:
    return max_of(logits.length, logits.__getitem__)


def _log_sum_exp(logits: Ref) -> Value:
    peak = _peak(logits)
    return peak + log(sum_of(logits.length, lambda j: exp(logits[j] - peak)))


def _is_finite(x: Value) -> Value:
    return abs(x) < math.inf
