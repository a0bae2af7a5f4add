"""How a workload is sent, and what its latencies are held to."""

from fnllm.fields import integer, number
from fnllm.validation import Options, option


class TrafficOptions(Options, frozen=True):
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
