"""Requests to replay: their times, lengths and shared prefixes, and how they are sent."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float64, Int32, Int64, UInt64

from fnllm.option_models import Options, option
from fnllm.validation import integer, number

MAX_REQUESTS = 5_000_000
MAX_LENGTH = 2**24
MAX_DAYS = 366
MAX_SECONDS = MAX_DAYS * 24 * 3600


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """A prompt starts with its blocks, if it has any, and the rest of it is its own.

    Equal block ids stand for equal tokens. A prompt may end before its last block does.
    """

    time: Float64[np.ndarray, " requests"]  # Seconds from the first request, sorted.
    input_length: Int64[np.ndarray, " requests"]
    output_length: Int64[np.ndarray, " requests"]
    line: Int64[np.ndarray, " requests"]  # In the file, from 1.
    first_block: Int64[np.ndarray, " requests"]  # An index into `block_ids`.
    block_count: Int64[np.ndarray, " requests"]
    block_ids: UInt64[np.ndarray, " blocks"]
    block_tokens: int
    seed: int = 0  # Workloads with different seeds share nothing.

    def __len__(self) -> int:
        return len(self.time)

    def prompt(self, i: int, vocab_size: int) -> Int32[np.ndarray, " tokens"]:
        length, first = int(self.input_length[i]), self.first_block[i]
        ids = self.block_ids[first : first + self.block_count[i]]
        shared = _tokens(ids + self._salts[0], self.block_tokens, vocab_size)[:length]
        if len(shared) == length:
            return shared
        own = np.array([i], np.uint64) + self._salts[1]
        return np.concatenate([shared, _tokens(own, length - len(shared), vocab_size)])

    @functools.cached_property
    def _salts(self) -> UInt64[np.ndarray, "2"]:
        """They keep a request's number apart from the block id that equals it."""
        return _mix(np.array([2 * self.seed, 2 * self.seed + 1], np.uint64))


def _tokens(
    ids: UInt64[np.ndarray, " blocks"], each: int, vocab_size: int
) -> Int32[np.ndarray, " blocks*each"]:
    """Multiply-shift hashing: one product a token, of which only the well-mixed top is used."""
    hashes = np.multiply.outer(_mix(ids), _multipliers((each - 1).bit_length())[:each]).ravel()
    hashes >>= 32
    hashes *= int(vocab_size)  # With the shift, it scales to the vocabulary without a division.
    hashes >>= 32
    return hashes.astype(np.int32)


@functools.cache
def _multipliers(bits: int) -> UInt64[np.ndarray, " offsets"]:
    """An odd number for each offset in a block."""
    return _mix(np.arange(2**bits, dtype=np.uint64)) | 1


def _mix(x: UInt64[np.ndarray, " n"]) -> UInt64[np.ndarray, " n"]:
    """SplitMix64, which is a bijection."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


class TrafficOptions(Options, frozen=True):
    """How a workload is sent, and what its latencies are held to."""

    rate_scale: float = option(1.0, number(0.01, 1e12), "Requests come this many times as fast.")
    concurrency: int | None = option(
        None, integer(1), "Most requests unfinished at once; the next is sent when one ends."
    )
    ttft_target: float | None = option(
        None, number(0, 1e9), "Goodput counts requests whose first token came within these seconds,"
    )
    tpot_target: float | None = option(
        None, number(0, 1e9), "and whose later tokens took no more than these each, on average."
    )

    @property
    def latency_target(self) -> tuple[float | None, float | None]:
        return self.ttft_target, self.tpot_target
