"""Prefill and decode workers. A long prompt's pages go in two pieces, one after the other."""

import json
import os
import signal
import socket
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import zmq

import fnllm
from fnllm import cli
from fnllm.disagg import kv_consumer, kv_producer, transport
from fnllm.disagg.kv_consumer import KvConsumer
from fnllm.tracing.reader import Trace
from tests import adapters, checkpoints, engines, traces, workers
from tests.engines import PAGE, SMALL, TWO_TOKENS, completions, greedy, prompt
from tests.workers import drain, until

pytestmark = pytest.mark.slow

LONG = prompt(150)
# Where a transfer has got to, by the pieces that were asked for and those that have arrived.
STAGES = {"sent": None, "first asked": (1, 0), "last asked": (2, 1)}


@pytest.fixture(autouse=True)
def quick_turns(monkeypatch):
    monkeypatch.setattr(kv_producer, "PING_SECONDS", 0.005)


@pytest.fixture(scope="module")
def reference(tiny):
    return engines.Reference(tiny, **SMALL, max_loras=1)


@pytest.fixture
def prefill(tiny):
    made = workers.Prefill(tiny)
    yield made
    made.worker.close()


@pytest.fixture
def decode(tiny, prefill):
    with connect(tiny, prefill) as made:
        yield made
        workers.assert_clean(made)


def connect(folder, *prefills, **changes):
    changes.setdefault("prefill_workers", [x.address for x in prefills])
    return engines.make(folder, **workers.SIZES | {"transfer_timeout": 600} | changes)


def story(engine, request_id):
    kinds = "in_transfer", "received", "started", "timed_out", "transfer_failed", "deferred"
    return [x.reason for x in engine.decisions if x.request_id == request_id and x.reason in kinds]


def bring_to(stage, decode, prefill, request_id="it", **keywords):
    """Leaves the prefill worker paused, with the decode worker's last word unread."""

    def reached():
        decode.step()
        [transfer] = decode._core.kv_connector._transfers.values()
        if STAGES[stage] in (None, (2 - len(transfer.unasked), 2 - transfer.missing)):
            return True
        return prefill.step()

    prefill.pause()
    decode.submit(LONG, greedy(), request_id=request_id, **keywords)
    until(reached)


def finish(decode):
    [out] = completions(drain(decode)).values()
    return out


@pytest.mark.parametrize("overlap", [False, True])
def test_each_token_comes_once_with_a_single_engines_bits(tiny, prefill, reference, overlap):
    eos_first = greedy(5, ignore_eos=False, logit_bias={checkpoints.EOS: 100})
    requests = [(prompt(n, n), greedy(1)) for n in (1, 2, PAGE, PAGE + 1)]
    requests += [(prompt(9), eos_first), (LONG, greedy(30, temperature=4, **TWO_TOKENS))]
    with connect(tiny, prefill, overlap=overlap) as decode:
        ids = [decode.submit(*request) for request in requests]
        updates = drain(decode)
        assert [story(decode, x) for x in ids] == [["started"], *[["in_transfer", "received"]] * 5]
        assert any(x.accepted for x in decode.decisions)
        workers.assert_clean(decode)
    for (request_id, _), out in completions(updates).items():
        assert [
            t for x in updates if x.request_id == request_id for t in x.token_ids
        ] == out.token_ids
        reference.check(out)
    prefill.assert_clean()


def test_several_of_each_with_choices_and_an_adapter(tiny, prefill, reference, tmp_path):
    other, adapter = workers.Prefill(tiny), adapters.write(tmp_path, tiny)
    with other.worker, connect(tiny, prefill, other) as a, connect(tiny, other, prefill) as b:
        for decode in a, b:
            decode.submit(prompt(40, 1), greedy(temperature=1, n=2))
            decode.submit(prompt(40, 1), greedy(), adapter=adapter)
        outs = [out for x in (a, b) for out in completions(drain(x)).values()]
        reference.check(*outs)
        assert sorted(x.fetched for x in a.decisions if x.reason == "in_transfer") == [1, 3, 3]
        assert not {"started", "transfer_failed"} & (engines.reasons(a) | engines.reasons(b))
        assert any(x.cached_tokens for x in outs)
        for x in prefill, other:
            assert any(record.reason == "started" for record in x.core.decision_log.records)
            x.assert_clean()


def test_decodes_go_on_while_a_transfer_is_pending_and_only_a_blocked_worker_waits(
    tiny, prefill, monkeypatch
):
    with connect(tiny, prefill, max_tokens_in_buffer=160) as decode:
        decode.submit([5], greedy(20), request_id="running")
        decode.step()
        bring_to("sent", decode, prefill)
        waits = []
        monkeypatch.setattr(KvConsumer, "wait", lambda self, seconds: waits.append(seconds))
        until(lambda: completions(decode.step()))
        assert (waits, story(decode, "it")) == ([], ["in_transfer"])
        decode.step()
        decode.submit(prompt(20, 1), greedy(), request_id="next")
        decode.step()
        assert waits == [0, 0.05]
        deferred, blocked = list(decode.decisions)[-2:]
        assert (deferred.ledger, deferred.need, deferred.free) == ("transfers", 2, 0)
        assert blocked.reason == "blocked"
        prefill.running.set()
        drain(decode)
        assert story(decode, "next") == ["deferred", "in_transfer", "received"]


@pytest.mark.parametrize("stage", STAGES)
def test_late_data_after_a_cancel_reaches_no_one(decode, prefill, reference, stage):
    bring_to(stage, decode, prefill)
    decode.cancel("it")
    decode.cancel("it")
    decode.submit(prompt(180, 1), greedy(), request_id="it")  # It needs the same pages.
    decode.step()
    prefill.running.set()
    reference.check(finish(decode))
    prefill.assert_clean()


def test_a_cancel_at_every_turn_of_the_prefill_worker(decode, prefill):
    prefill.pause()
    for turns in range(7):
        decode.submit(prompt(30, turns), greedy(), request_id="it")
        for _ in range(turns):
            decode.step()
            prefill.step()
        decode.cancel("it")
        prefill.assert_clean()
        workers.assert_clean(decode)
        prefill.pause()


@pytest.mark.parametrize("stage", STAGES)
def test_a_silent_prefill_worker_costs_one_time_out(decode, prefill, reference, monkeypatch, stage):
    monkeypatch.setattr(kv_consumer, "GRACE_IF_LATE", 0)
    bring_to(stage, decode, prefill)  # At the last stage, only the last page is lost.
    workers.skip_ahead(decode._core, 600)
    reference.check(finish(decode))
    assert story(decode, "it") == ["in_transfer", "timed_out", "started"]
    [out] = decode.generate([prompt(20, 1)], greedy())
    assert story(decode, out.request_id) == ["in_transfer", "transfer_failed", "started"]
    prefill.assert_clean()
    until(
        lambda: decode._core.kv_connector.poll() or not decode._core.kv_connector.links[0].problem
    )
    [out] = decode.generate([prompt(20, 2)], greedy())
    assert story(decode, out.request_id) == ["in_transfer", "received"]


def test_a_request_can_fail_instead_and_one_time_out_fails_no_other(
    tiny, prefill, monkeypatch, caplog, tmp_path
):
    monkeypatch.setattr(kv_consumer, "GRACE_IF_LATE", 600)
    with connect(tiny, prefill, kv_load_failure_policy="fail", trace=tmp_path) as decode:
        bring_to("last asked", decode, prefill)
        workers.skip_ahead(decode._core, 600)
        out = finish(decode)
        assert (out.token_ids, out.text, out.finish_reason) == ([], "", "error")
        assert f"{prefill.address} failed: it exceeded transfer_timeout" in out.stop_reason
        assert caplog.messages == [out.stop_reason]
        decode.submit(prompt(20, 1), greedy())
        assert not decode.step(0.1)
        prefill.running.set()
        assert finish(decode).finish_reason == "length"
        prefill.assert_clean()
        workers.assert_clean(decode)
    traces.check(decode, tmp_path)
    told = decode.explain("it")
    assert [x.reason for x in told.spans] == ["in_transfer", "timed_out"]
    assert (told.outcome, told.fetched) == ("error", 0)


@pytest.mark.parametrize("stage", STAGES)
def test_a_prefill_worker_outlives_its_peer(tiny, prefill, stage):
    with connect(tiny, prefill) as decode:
        bring_to(stage, decode, prefill)
        until(lambda: prefill.step() or prefill.sender.jobs or stage == "last asked")
    prefill.assert_clean()


def test_a_prefill_worker_gives_up_on_a_silent_peer(tiny, reference, tmp_path):
    prefill = workers.Prefill(tiny, trace=tmp_path / "prefill")
    with prefill.worker, connect(tiny, prefill, trace=tmp_path / "decode") as decode:
        bring_to("sent", decode, prefill)
        until(lambda: prefill.step() or any(x.completion for x in prefill.sender.jobs.values()))
        workers.skip_ahead(prefill.core, 60)
        prefill.assert_clean()
        reference.check(finish(decode))
        assert "were not taken" in next(
            x.why for x in decode.decisions if x.reason == "transfer_failed"
        )
        workers.assert_clean(decode)
    traces.check(decode, tmp_path / "decode")
    fnllm.assert_replays(tmp_path / "prefill")
    [job] = traces.read(tmp_path / "prefill", "requests")
    assert traces.read(tmp_path / "prefill", "decisions")[-1]["reason"] == "timed_out"
    [span] = fnllm.explain(tmp_path / "prefill", job["request_id"]).spans
    assert (span.reason, span.steps) == ("running", 19)  # For 149 tokens, and none after its end.


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({}, "weights"), ({"dtype": "bfloat16"}, "dtype"), ({"page_size": 32}, "page_size")],
)
def test_a_peer_that_does_not_match_is_refused_up_front(tiny, prefill, tmp_path, changes, cause):
    weights = checkpoints.tensors()
    weights["model.layers.1.mlp.up_proj.weight"][77, 5] *= -1
    folder = tiny if changes else checkpoints.write(tmp_path, weights=weights)
    with pytest.raises(fnllm.InputError, match=f"{prefill.address}: it differs in {cause}"):
        connect(folder, prefill, **changes)


def test_a_job_that_the_prefill_worker_cannot_do_is_recomputed(tiny, decode, reference, tmp_path):
    decode.submit(LONG, greedy(), request_id="it", adapter=adapters.write(tmp_path, tiny))
    adapters.write(tmp_path, tiny, seed=1)
    out = finish(decode)
    assert "has other weights" in next(x.why for x in decode.decisions if x.why != "none")
    adapters.write(tmp_path, tiny)
    reference.check(out)


def test_a_request_for_pages_that_crosses_their_time_out_gets_an_error(decode, prefill, reference):
    bring_to("first asked", decode, prefill)
    workers.skip_ahead(prefill.core, 60)
    with (
        mock.patch.object(transport, "inbox", lambda socket: ()),
        mock.patch.object(prefill.sender, "_send"),
    ):
        prefill.step()
    prefill.running.set()
    reference.check(finish(decode))
    assert "no longer holds" in next(x.why for x in decode.decisions if x.why != "none")
    [out] = decode.generate([prompt(20, 1)], greedy())
    assert story(decode, out.request_id) == ["in_transfer", "received"]


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [({"pool": 1}, "pool"), ({"places": [11] * 8}, "no such"), ({"places": [-1] * 8}, "place")],
)
def test_a_request_for_other_pages_gets_an_error(decode, monkeypatch, wrong, cause):
    def garbled(self, message):
        send(
            self,
            message.model_copy(update=wrong) if type(message) is transport.Send else message,
        )

    send = kv_consumer.Connection.send
    monkeypatch.setattr(kv_consumer.Connection, "send", garbled)
    decode.generate([LONG], greedy())
    assert cause in next(x.why for x in decode.decisions if x.why != "none").rpartition("failed")[2]


def test_a_wait_ends_with_the_transfers_time_out(decode, prefill):
    bring_to("sent", decode, prefill)
    workers.skip_ahead(decode._core, 599.8)
    decode.step(timeout=2_000_000)
    assert story(decode, "it") == ["in_transfer", "timed_out"]
    decode.cancel("it")
    prefill.assert_clean()


def test_bad_messages_stop_no_worker(decode, prefill, reference):
    with zmq.Context.instance().socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://{prefill.address}")
        for data in b"\x80\x04.", b"[]", b'{"kind": "Release", "job": []}', b'{"kind": "x"}':
            stranger.send(data)
        for places in [None], [-5]:
            stranger.send_json(
                {"kind": "Send", "job": 0, "ticket": -1, "pool": 9, "places": places}
            )
        texts = {"cache_salt": "\ud800", "adapter": "", "adapter_digest": ""}
        bad = transport.Prefill(job=0, tokens=[-1], priority=0, whole_pages=False, **texts)
        stranger.send(transport.encode(bad))
        assert stranger.poll(120_000)
        assert "token ids" in transport.decode(stranger.recv()).why
    [out] = decode.generate([LONG], greedy())
    assert story(decode, out.request_id) == ["in_transfer", "received"]
    reference.check(out)


def test_no_worker_at_an_address(tiny):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = "{}:{}".format(*mute.getsockname())
        with pytest.raises(fnllm.InputError, match=f"{address}: it has not answered"):
            connect(tiny, prefill_workers=address, transfer_timeout=0.2)
        with pytest.raises(fnllm.InputError, match=f"cannot listen on {address}"):
            workers.Prefill(tiny, transfer_port=mute.getsockname()[1])


def test_a_worker_killed_in_mid_transfer_and_replaced(tiny, reference, monkeypatch):
    monkeypatch.setattr(kv_consumer, "GRACE_IF_CUT", 600)
    flags = [f"--{name}={value}" for name, value in workers.options(tiny).items()]
    command = [sys.executable, "-m", "fnllm", "prefill", f"--model={tiny}", *flags]

    def take_and_kill(*args):
        take(*args)
        process.send_signal(signal.SIGKILL)
        process.wait()

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, take = process.stdout.readline().strip(), KvConsumer._write_pages
            decode = connect(tiny, prefill_workers=address)
            listening = [x for x in psutil.Process(process.pid).net_connections() if not x.raddr]
            assert {x.laddr.ip for x in listening} == {"127.0.0.1"}
            [whole] = decode.generate([prompt(40)], greedy(30, temperature=4, **TWO_TOKENS))
            assert story(decode, whole.request_id) == ["in_transfer", "received"]
            assert any(x.accepted for x in decode.decisions)
            monkeypatch.setattr(KvConsumer, "_write_pages", take_and_kill)
            [cut] = decode.generate([prompt(150, 1)], greedy())
            assert process.returncode == -signal.SIGKILL
        finally:
            process.kill()
    with decode:
        assert story(decode, cut.request_id) == ["in_transfer", "transfer_failed", "started"]
        workers.assert_clean(decode)
        with workers.Prefill(tiny, transfer_port=int(address.split(":")[1])).worker:
            [again] = decode.generate([prompt(150, 2)], greedy())
        assert story(decode, again.request_id) == ["in_transfer", "received"]
    reference.check(whole, cut, again)


def test_one_command_starts_a_pair(tiny, reference, capsys, tmp_path):
    flags = engines.options(tiny, **workers.SIZES) | {"model": tiny, "prompt": "abc é", "seed": 3}
    flags |= {"prefill_workers": 1, "kv_load_failure_policy": "fail", "max_tokens": 9}
    flags["trace"] = tmp_path
    assert cli.main(["generate", "--json", *(f"--{k}={v}" for k, v in flags.items())]) == 0
    out = json.loads(capsys.readouterr().out)
    expected = reference(out["prompt_token_ids"], fnllm.SamplingParams(**out["params"]))
    assert out["logprobs"] == expected.logprobs
    assert not psutil.Process().children()
    assert "LOCAL_WORLD_SIZE" not in os.environ
    assert fnllm.assert_replays(tmp_path).closed
    assert [x["outcome"] for x in traces.read(tmp_path / "prefill-0", "outcomes")] == ["length"]
    assert Trace(tmp_path / "prefill-0").header.parts


def test_it_can_neither_sleep_nor_take_new_weights(tiny, decode):
    for change in decode.sleep, lambda: decode.update_params(fnllm.load(tiny)[1]):
        with pytest.raises(fnllm.InputError, match="cannot reach prefill_workers"):
            change()
