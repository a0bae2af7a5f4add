"""Where sequences go when replicas are lost, with stand-ins for the replicas."""

import collections
import dataclasses
import random

import pytest

pytest.importorskip("ray")

from fnllm.core.engine_core import CoreOutputs
from fnllm.inputs.weight_version import WeightVersion
from fnllm.replicas.dispatcher import MOST_LOSSES, Dispatcher
from fnllm.replicas.messages import SequenceEnd, SequenceReport
from fnllm.replicas.routing_log import RoutingLog
from fnllm.requests.sequence import StepOutput
from fnllm.scheduler.plan import Finish
from tests import engines
from tests.engines import greedy, prompt

pytestmark = pytest.mark.slow  # The quick suite is installed without Ray.

SLOTS = 4


@dataclasses.dataclass(eq=False)
class StandIn:
    replica: int
    name: str = ""
    is_ready: bool = True
    failure: str = ""
    running: dict = dataclasses.field(default_factory=dict)  # Requests by key.

    def tell(self, method, items):
        for x in items:
            if method == "assign":
                self.running |= dict.fromkeys(x.keys.values(), x.request)
            else:
                del self.running[x]


@pytest.fixture(scope="module")
def prepare(tiny):
    with engines.make(tiny) as engine:
        submit = engine._preparer.submit
        yield lambda name, params=None: submit(prompt(5), params or greedy(2), request_id=name)


def start(replicas):
    dispatcher = Dispatcher([0] * replicas, SLOTS, WeightVersion(), RoutingLog(1, None), id)
    dispatcher.sessions = [StandIn(i) for i in range(replicas)]
    return dispatcher, CoreOutputs([], [])


def report(key, tokens, finish=Finish.NOT_YET):
    output = StepOutput(tokens, [-1.0] * len(tokens), [{}] * len(tokens), finish, "")
    return SequenceReport(key, output, 0, False, 0, None, SequenceEnd() if finish else None)


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("deadly", [0, 17, 39])
def test_a_request_that_kills_every_replica_fails_alone(prepare, replicas, deadly):
    (dispatcher, outputs), deaths = start(replicas), 0
    dispatcher.add([x for i in range(40) for x in prepare(i)])
    for _ in range(200):
        dispatcher.dispatch()
        for session in dispatcher.sessions:
            if any(x.request_id == deadly for x in session.running.values()):
                dispatcher.lose(session, outputs)
                dispatcher.sessions[session.replica], deaths = StandIn(session.replica), deaths + 1
            elif session.running:
                key, _ = session.running.popitem()
                dispatcher.receive(session, report(key, [5, 6], Finish.LENGTH), outputs)
    reasons = {x.request_id: x.completion.finish_reason for x in outputs.finished}
    assert reasons == dict.fromkeys(range(40), "length") | {deadly: "error"}
    assert (len(outputs.finished), deaths, dispatcher._tracked) == (40, MOST_LOSSES, {})


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_events_loses_or_doubles_a_token(prepare, seed):
    """A stand-in's tokens count up from those that it was sent, and its reports arrive late."""
    (dispatcher, outputs), rng, length = start(3), random.Random(seed), 4
    sequences = [x for i in range(40) for x in prepare(i, greedy(length, n=1 + i % 2))]
    dispatcher.add(sequences)
    made, unread = collections.Counter(), collections.deque()
    for _ in range(5000):
        dispatcher.dispatch()
        session, chance = rng.choice(dispatcher.sessions), rng.random()
        if chance < 0.006:
            dispatcher.lose(session, outputs)
            dispatcher.sessions[session.replica] = StandIn(session.replica, is_ready=False)
        elif chance < 0.02:
            dispatcher.cancel([rng.choice(sequences)])
        elif chance < 0.1:
            dispatcher.open(session)
        elif chance < 0.6 and unread:
            dispatcher.receive(*unread.popleft(), outputs)
        elif tokens := {
            key: token
            for key, request in session.running.items()
            if (token := len(request.output_token_ids) + made[key]) < length
        }:
            key, token = rng.choice(list(tokens.items()))
            made[key] += 1
            finish = Finish.LENGTH if token == length - 1 else Finish.NOT_YET
            unread.append((session, report(key, [token], finish)))
    assert not any([dispatcher._tracked, *dispatcher._assigned, *dispatcher._waiting])
    for x in sequences:
        own = [y for y in outputs.updates if (y.request_id, y.index) == (x.request_id, x.index)]
        shown = [token for y in own for token in y.token_ids]
        is_whole = not x.cancelled and x.completion.finish_reason != "error"
        assert shown == list(range(length if is_whole else len(shown)))
        assert outputs.finished.count(x) == (not x.cancelled)


def test_a_replica_that_is_back_gets_its_share_of_the_queue(prepare):
    dispatcher, outputs = start(2)
    busy, back = dispatcher.sessions
    back.is_ready = False
    dispatcher.add([x for i in range(20) for x in prepare(i)])
    dispatcher.dispatch()
    dispatcher.receive(busy, report(max(busy.running), [5]), outputs)  # This one has begun.
    dispatcher.open(back)
    dispatcher.dispatch()
    assert [x.request_id for x in busy.running.values()] == [*range(10), 19]
    assert [x.request_id for x in back.running.values()] == [*range(10, 19)]


def test_a_lost_replicas_late_report_counts_for_nothing(prepare):
    dispatcher, outputs = start(1)
    [old] = dispatcher.sessions
    dispatcher.add(prepare("kept") + (cancelled := prepare("cancelled")))
    dispatcher.dispatch()
    key, _ = old.running
    dispatcher.receive(old, report(key, [5]), outputs)
    dispatcher.lose(old, outputs)
    dispatcher.cancel(cancelled)
    dispatcher.dispatch()  # There is no replica for it yet.
    [new] = dispatcher.sessions = [StandIn(0)]
    dispatcher.dispatch()
    dispatcher.receive(old, report(key, [7], Finish.LENGTH), outputs)
    [(key, request)] = new.running.items()
    assert (request.request_id, request.output_token_ids) == ("kept", [5])
    dispatcher.receive(new, report(key, [6], Finish.LENGTH), outputs)
    assert [x.token_ids for x in outputs.updates] == [[5], [6]]
