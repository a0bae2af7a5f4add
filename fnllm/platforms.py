"""The defaults that depend on whether the model runs on a CPU, or on how large an accelerator."""

from typing import NamedTuple

import jax

# The GPU defaults suit an H100, of which JAX takes 60 GiB. With less than this, one is small.
LARGE_MEMORY = 48 * 2**30
MOST_HALVINGS = 3


class Platform(NamedTuple):
    is_cpu: bool
    dtype: str
    page_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    step_flops: int  # The default token budget grows up to fourfold while a step has so few FLOPs.
    speculative_budget: int
    max_scheduler_steps: int
    burst_bytes: int  # A default burst has as many steps as read so many bytes of weights.
    overlap: bool
    rows_started_at_once: int  # A CPU would pay for the padding, and a GPU for each call.
    logprobs_batched_tokens: int  # The default `max_num_batched_tokens` of `logprobs`, at most.
    logprobs_head_rows: int  # The tokens whose logits `logprobs` holds at a time.
    warm_up: bool  # Whether servers and workers compile every step size before they start.
    compile_by_layer: bool  # XLA's CPU backend takes seconds for each portable layer.
    compile_threads: int | None  # Of `warm_up`. A CPU's memory plan has little room for more.
    optimize_scheduler: bool  # Beside a model on a CPU, only the scheduler's compile time shows.
    cache_programs: bool  # Whether a second start skips tracing. No GPU has been tested.
    is_small: bool = False

    def with_memory(self, memory: int | str) -> "Platform":
        """For an accelerator whose allocator has so many bytes. A word says that nobody knows.

        A card's bandwidth and FLOPs are roughly in proportion to its memory. So the sizes that
        stand for a time are halved together with those that stand for memory.
        """
        if self.is_cpu or isinstance(memory, str) or memory >= LARGE_MEMORY:
            return self
        halvings = sum(memory < LARGE_MEMORY >> i for i in range(MOST_HALVINGS))
        return self._replace(
            is_small=True,
            max_num_seqs=self.max_num_seqs >> halvings,
            step_flops=self.step_flops >> halvings,
            burst_bytes=self.burst_bytes >> halvings,
            logprobs_batched_tokens=self.logprobs_batched_tokens >> halvings,
            logprobs_head_rows=self.logprobs_head_rows >> halvings,
        )


CPU = Platform(
    is_cpu=True,
    dtype="float32",
    page_size=16,
    max_num_seqs=32,
    max_num_batched_tokens=256,
    step_flops=0,
    speculative_budget=8,
    max_scheduler_steps=8,
    burst_bytes=2**32,  # About 100 ms on two cores.
    overlap=False,
    rows_started_at_once=1,
    logprobs_batched_tokens=512,
    logprobs_head_rows=128,
    warm_up=False,
    compile_by_layer=True,
    compile_threads=1,
    optimize_scheduler=False,
    cache_programs=True,
)
GPU = Platform(
    is_cpu=False,
    dtype="bfloat16",
    page_size=64,
    max_num_seqs=256,
    max_num_batched_tokens=2048,
    step_flops=2**45,  # About 50 ms on Hopper.
    speculative_budget=128,
    max_scheduler_steps=8,
    burst_bytes=2**35,  # About 10 ms on Hopper.
    overlap=True,
    rows_started_at_once=16,
    logprobs_batched_tokens=16384,
    logprobs_head_rows=2048,
    warm_up=True,
    compile_by_layer=False,
    compile_threads=None,
    optimize_scheduler=True,
    cache_programs=False,
)


def named(backend: str) -> Platform:
    """By the name of a JAX back end."""
    return CPU if backend == "cpu" else GPU


def current() -> Platform:
    stats = jax.local_devices()[0].memory_stats() or {}
    return named(jax.default_backend()).with_memory(stats.get("bytes_limit") or "unknown")
