"""Loads a running `fnllm serve` with requests of which a tenth leave and a tenth are malformed.

python -m experiments.load --base_url http://127.0.0.1:8000 --model M

The server needs --warm_up, or compiling would count as growth, and the default dtype and page size.
It fails on any 5xx, on anything left held, on memory that grows, and on a sampled response that is
not its reference run's. Nothing else may use the server meanwhile.
"""

import asyncio
import collections
import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx
import numpy as np
from absl import app, flags, logging
from prometheus_client.parser import text_string_to_metric_families

import fnllm

PHASES, SAMPLES = 5, 20
# After the first phase. The engine fills its records of the latest 10,000 requests meanwhile.
MOST_GROWTH = 32 * 2**20
SETTLING_SECONDS = 60
ALONE = {"max_num_seqs": 1, "enable_prefix_caching": False, "overlap": False}
FAULTS = [{"prompt": [-1]}, {"top_k": 0.5}, {"best_of": 2}, {"logit_bias": {"999999999": 1}}]

Reference = Callable[[list[int], fnllm.SamplingParams], fnllm.Completion]


class Request(NamedTuple):
    kind: str  # "plain", "leaves" or "malformed".
    prompt: list[int]
    sampling: dict[str, Any]
    stream: bool
    number: int


def draw(number: int) -> Request:
    """Prompts share a few stems, so that there are hits."""
    rng, kind = np.random.default_rng(number), {3: "leaves", 7: "malformed"}.get(number % 10)
    stem = np.random.default_rng(rng.integers(8)).integers(3, 256, rng.integers(64))
    prompt = [*stem.tolist(), *rng.integers(3, 256, rng.integers(1, 32)).tolist()]
    sampling = {"seed": number, "temperature": float(rng.choice([0, 0.8])), "logprobs": 2}
    sampling["max_tokens"] = int(rng.integers(1, 32))
    sampling |= {"max_tokens": 2000, "ignore_eos": True} if kind == "leaves" else {}
    return Request(kind or "plain", prompt, sampling, bool(rng.integers(2)), number)


async def send(client: httpx.AsyncClient, x: Request) -> tuple[int | None, list[Any]]:
    """The status, unless the client left first, and the chunks of the only choice."""
    body = x.sampling | {"prompt": x.prompt, "stream": x.stream, "return_token_ids": True}
    faults = [json.dumps(body | fault) for fault in FAULTS] + [json.dumps(body)[:-1]]
    raw = faults[x.number // 10 % len(faults)] if x.kind == "malformed" else json.dumps(body)
    status, replies = None, []
    try:
        async with (
            asyncio.timeout(0.3 if x.kind == "leaves" and not x.stream else None),
            client.stream("POST", "/v1/completions", content=raw) as response,
        ):
            status = response.status_code
            async for line in response.aiter_lines():
                if line not in ("", "data: [DONE]") and status == 200:
                    replies.append(json.loads(line.removeprefix("data: ")))
                if x.kind == "leaves":
                    break
    except TimeoutError:
        pass
    if any("error" in reply for reply in replies):
        return 500, []
    return status, [reply["choices"][0] for reply in replies]


async def settled(client: httpx.AsyncClient) -> dict[str, float]:
    """The server's metrics once it holds nothing, or has had long enough."""
    end = time.monotonic() + SETTLING_SECONDS
    while True:
        await asyncio.sleep(0.2)
        read: dict[str, float] = collections.defaultdict(float)
        for family in text_string_to_metric_families((await client.get("/metrics")).text):
            for x in family.samples:
                label = x.labels.get("outcome") or x.labels.get("status", "")[:1]
                read[f"{x.name} {label}".strip()] += x.value
        held = read["fnllm_pending_choices"] or read["fnllm_kv_cache_usage"]
        if not held or time.monotonic() > end:
            return read


async def load(
    url: str, key: str | None, requests: list[Request], at_once: int
) -> tuple[dict[int, Any], list[dict[str, float]]]:
    """The replies by number, and the metrics before the load and after each phase of it."""
    replies: dict[int, Any] = {}
    settings: Any = {"base_url": url, "timeout": None, "trust_env": False}
    settings["headers"] = {"Authorization": f"Bearer {key}"} if key else {}

    async def work(client: httpx.AsyncClient, left: Any) -> None:
        for x in left:
            replies[x.number] = await send(client, x)

    async with httpx.AsyncClient(**settings) as monitor:
        readings, size = [await settled(monitor)], -(-len(requests) // PHASES)
        for start in range(0, len(requests), size):
            left = iter(requests[start : start + size])
            limits = httpx.Limits(max_connections=at_once)
            async with httpx.AsyncClient(**settings, limits=limits) as client:
                await asyncio.gather(*(work(client, left) for _ in range(at_once)))
            readings.append(await settled(monitor))
    return replies, readings


def run(
    url: str, reference: Reference, count: int = 2000, at_once: int = 64, key: str | None = None
) -> dict[str, tuple[Any, bool]]:
    """For each check, what was found and whether that passes."""
    requests = [draw(i) for i in range(count)]
    replies, readings = asyncio.run(load(url, key, requests, at_once))
    before, *_, after = readings

    def is_exact(x: Request) -> bool:
        out, (_, chunks) = (
            reference(x.prompt, fnllm.SamplingParams(**x.sampling)),
            replies[x.number],
        )
        tokens = [token for chunk in chunks for token in chunk["token_ids"]]
        logprobs = [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]]
        text = "".join(chunk["text"] for chunk in chunks)
        return (tokens, logprobs, text) == (out.token_ids, out.logprobs, out.text)

    def grown(name: str) -> float:
        return after[name] - before[name]

    plain = [x for x in requests if x.kind == "plain"]
    exact = [is_exact(x) for x in plain[:: max(len(plain) // SAMPLES, 1)]]
    statuses = collections.Counter((x.kind, replies[x.number][0]) for x in requests)
    expected = {("plain", 200), ("malformed", 400), ("leaves", 200), ("leaves", None)}
    memory = [x["process_resident_memory_bytes"] for x in readings[1:]]
    return {
        "statuses": (dict(statuses), statuses.keys() <= expected),
        "5xx that the server counted": (n := grown("fnllm_responses_total 5"), n == 0),
        "choices cancelled": (n := grown("fnllm_choices_total cancelled"), n > 0),
        "choices still pending": (n := after["fnllm_pending_choices"], n == 0),
        "share of pages still held": (n := after["fnllm_kv_cache_usage"], n == 0),
        "files left open": (n := grown("process_open_fds"), n <= 0),
        "MiB after each phase": (
            [round(x / 2**20) for x in memory],
            max(memory) - memory[0] <= MOST_GROWTH,
        ),
        "identical to their reference runs": (f"{sum(exact)} of {len(exact)}", all(exact)),
    }


def main(_: list[str]) -> int:
    given = flags.FLAGS
    logging.set_verbosity(logging.WARNING)  # Or there is a line for each request.

    def reference(prompt: list[int], params: fnllm.SamplingParams) -> fnllm.Completion:
        with fnllm.Engine(given.model, max_model_len=256, **ALONE) as engine:
            return engine.generate([prompt], params, progress=False)[0]

    key = os.environ.get("FNLLM_API_KEY")
    found = run(given.base_url, reference, given.requests, given.at_once, key)
    for name, (value, passes) in found.items():
        print(f"{'ok' if passes else 'FAILED':6}  {name}: {value}")
    return int(not all(passes for _, passes in found.values()))


if __name__ == "__main__":
    flags.DEFINE_string("base_url", None, "The server's, without /v1.", required=True)
    flags.DEFINE_string("model", None, "The server's checkpoint, for references.", required=True)
    flags.DEFINE_integer("requests", 2000, "How many to send.", lower_bound=10)
    flags.DEFINE_integer("at_once", 64, "How many are in flight.", lower_bound=1)
    app.run(main)
