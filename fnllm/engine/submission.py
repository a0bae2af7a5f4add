"""For `AsyncEngine` and the server, which prepare a request on one thread and queue it later."""

import collections
import dataclasses
from collections.abc import Hashable

from fnllm.engine.calls import CallPreparer
from fnllm.engine.engine import Engine
from fnllm.requests.sequence import Sequence


def preparer(engine: Engine) -> CallPreparer:
    return engine._preparer


def as_one_request(sequences: list[Sequence], choices: int) -> list[Sequence]:
    """The scheduler will take them for a request with so many choices, which may be large."""
    for own in _by_request(sequences):
        request = own[0].request and dataclasses.replace(own[0].request, choices=choices)
        for sequence in own:
            sequence.request, sequence.choices = request, choices
    return sequences


def submit(sequences: list[Sequence], engine: Engine) -> None:
    """Queues them for `step`."""
    for sequence in sequences:
        if not sequence.streamed:  # Only an update tells that it has finished.
            sequence.streamed = sequence.coalesced = True
    for choices in _by_request(sequences):
        engine._client.queue(choices)


def _by_request(sequences: list[Sequence]) -> list[list[Sequence]]:
    requests = collections.defaultdict[Hashable, list[Sequence]](list)
    for sequence in sequences:
        requests[sequence.request_id].append(sequence)
    return list(requests.values())
