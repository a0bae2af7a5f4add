"""How a workload is sent, and what its latencies are held to."""

import dataclasses

from fnllm.fields import check_options, integer, number, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrafficOptions:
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

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def latency_target(self) -> tuple[float | None, float | None]:
        return self.ttft_target, self.tpot_target
