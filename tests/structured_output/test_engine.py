"""Constrained requests are valid, and have their reference's bits under every disturbance."""

import json
import math
import re
from unittest import mock

import numpy as np
import pytest

import fnllm
from fnllm import cli, step
from fnllm.structured_output import grammar_compiler
from fnllm.tracing.reader import Trace
from tests import checkpoints, engines, workers
from tests.checkpoints import EOS
from tests.constraints import (
    COMPACT,
    DEAD_END,
    LOOSE,
    REPEATS,
    SCHEMA,
    TOO_WIDE,
    assert_valid,
    constrained,
)
from tests.engines import SMALL, completions, drain, greedy, prompt

token = checkpoints.byte_tokenizer().token_to_id
STEM = prompt(60)
PROCESSED = {"logprobs_mode": "processed_logprobs"}
VALID = [
    (STEM, constrained(COMPACT, temperature=0)),
    (STEM[:40] + prompt(25, 1), constrained(LOOSE, top_k=40, logprobs=3, **PROCESSED)),
    (STEM[:50], constrained(REPEATS, temperature=2, frequency_penalty=0.5, logprobs=2)),
    (prompt(1, 2), constrained(LOOSE, top_p=0.9, n=2)),
]
FAILING = [(STEM[:30], constrained(DEAD_END)), (STEM[:20], constrained(TOO_WIDE))]
FREE = [(STEM[:45], greedy(60)), (prompt(9, 3), greedy(60, temperature=1, top_k=9, logprobs=2))]


def run_all(engine, reference, drain=drain):
    """Runs them together, checks each, and returns the decisions about the valid ones."""
    groups = {"valid": VALID, "failing": FAILING, "free": FREE}
    for i in range(len(VALID)):
        for name, requests in groups.items():
            if i < len(requests):
                engine.submit(*requests[i], request_id=(name, i))
    outs = completions(drain(engine)).values()
    assert len(outs) == 9
    reference.check(*outs)
    assert_valid(*(x for x in outs if x.request_id[0] == "valid"))
    assert [x.finish_reason for x in outs if x.request_id[0] == "failing"] == ["error"] * 2
    return [x for x in engine.decisions if x.request_id and x.request_id[0] == "valid"]


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": SCHEMA},
        {"json": json.dumps(SCHEMA)},
        {"regex": r"\d{3}/[a-cé]{2,9}"},
        {"choice": ["yes", "yes, and", 'a "\\\n\x7f😀', "<s>", ""]},
    ],
)
def test_every_choice_is_valid(engine, constraint):
    outs = engine.generate("Hi", constrained(constraint, n=6, temperature=100))
    assert_valid(*outs)
    assert len({x.text for x in outs}) > 1
    assert all(x.params.structured_outputs == constraint for x in outs)


def test_json_object_gives_an_object(engine):
    brief = {token(x): 6 for x in '":}'}
    assert_valid(*engine.generate("Hi", constrained({"json_object": True}, n=4, logit_bias=brief)))


def test_a_grammar_names_added_tokens_and_ends_at_any_eos(tmp_path):
    folder = checkpoints.write(tmp_path, generation={"eos_token_id": [EOS, 0]})
    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    call = {"grammar": 'start: <tool_call> %json {"type": "boolean"} </tool_call>'}
    with engines.make(folder) as engine:
        outs = engine.generate("Hi", constrained(call, n=12, temperature=100))
    for out in outs:
        assert re.fullmatch("<tool_call>(true|false)</tool_call>", out.text)
        assert out.token_ids[0] == tokenizer.token_to_id("<tool_call>")
    assert {x.token_ids[-1] for x in outs} == {EOS, 0}


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_a_mix_has_reference_bits_and_replays(tiny, reference, tmp_path, overlap):
    with engines.make(tiny, overlap=overlap, trace=tmp_path) as engine:
        decisions = run_all(engine, reference)
        assert any(x.reused for x in decisions)
        engines.assert_clean(engine)
    decided = Trace(tmp_path).whole("decisions", ["request", "in_flight"]).to_pylist()
    assert any(x["in_flight"] for x in decided if x["request"] == 0) == overlap
    assert fnllm.assert_replays(tmp_path, with_model=True).tokens > 300


def test_a_prompt_in_chunks_is_masked_only_at_its_end(engine, reference):
    [out] = engine.generate([prompt(engines.BUDGET + 9)], constrained(LOOSE))
    assert "continued" in engines.reasons(engine)
    assert_valid(out)
    reference.check(out)


def test_others_burst_again_once_a_constrained_request_has_ended(engine, reference):
    outs = engine.generate([STEM] * 2, [constrained({"regex": "x{9}"}), greedy(40)])
    bursts = [x for x in engine.decisions if x.steps > 1 and x.tokens]
    assert {x.request_id for x in bursts} == {outs[1].request_id}
    assert bursts[0].step >= len(outs[0].token_ids) == 10
    reference.check(*outs)


def test_steps_without_a_constrained_row_make_no_masks(engine):
    engine.submit(STEM, constrained(LOOSE), request_id="cancelled")
    engine.step()
    engine.cancel("cancelled")
    with mock.patch.object(engines.runner(engine).executables, "mask_inputs") as mask_inputs:
        engine.generate([STEM], greedy(9))
    mask_inputs.assert_not_called()


def test_raw_logprobs_are_the_models_and_processed_ones_are_renormalised(engine):
    digits = {"regex": "[0-4]{6}"}
    both = [constrained(digits), constrained(digits, logprobs=20, **PROCESSED)]
    raw, processed = engine.generate([STEM] * 2, both)
    assert raw.token_ids == processed.token_ids
    assert engine.score([STEM + raw.token_ids])[0][len(STEM) - 1 :] == raw.logprobs
    for top in processed.top_logprobs[:-1]:
        assert top.keys() == set(map(token, "01234"))
        assert sum(map(math.exp, top.values())) == pytest.approx(1, abs=1e-5)
    assert processed.top_logprobs[-1] == {EOS: 0}


def test_a_bias_chooses_only_among_the_tokens_that_fit(engine):
    bias = {token("z"): 100, token("x"): -100, token("2"): 50, EOS: 100}
    [out] = engine.generate("Hi", constrained({"regex": "x[0-9]{3,}"}, logit_bias=bias))
    assert out.text == "x222"


@pytest.mark.parametrize(
    ("ending", "text", "finish_reason", "stop_reason"),
    [
        ({"max_tokens": 2}, "x-", "length", None),
        ({"stop": "-y"}, "x", "stop", "-y"),
        ({"stop_token_ids": [token("y")]}, "x-", "stop", token("y")),
        ({"stop_token_ids": [token("!")], "logit_bias": {token("!"): 100}}, "x-yz", "stop", 3),
    ],
)
def test_other_endings_still_apply(engine, ending, text, finish_reason, stop_reason):
    [out] = engine.generate("Hi", constrained({"regex": "x-yz"}, **ending))
    assert (out.text, out.finish_reason, out.stop_reason) == (text, finish_reason, stop_reason)


@pytest.mark.parametrize(
    ("constraint", "cause"), [(DEAD_END, "no token fits"), (TOO_WIDE, "max is 2000")]
)
def test_a_grammar_that_fails_on_the_way_ends_its_request(engine, constraint, cause):
    failed, other = engine.generate([STEM] * 2, [constrained(constraint), constrained(LOOSE)])
    assert re.fullmatch("[d-z]{11,12}", failed.text)
    assert failed.finish_reason == "error"
    assert re.match(f"structured_outputs failed: .*{cause}", failed.stop_reason)
    assert_valid(other)


def test_a_grammar_that_fails_leaves_its_prefix_cached(engine, reference):
    [failed] = engine.generate([STEM], constrained(DEAD_END))
    [later] = engine.generate([STEM + failed.token_ids + STEM], greedy())
    assert later.cached_tokens == len(STEM + failed.token_ids) // engines.PAGE * engines.PAGE
    reference.check(later)


def test_a_bad_grammar_is_refused_before_anything_starts(engine):
    with pytest.raises(fnllm.InputError, match=r"item 1: structured_outputs\.regex cannot be"):
        engine.generate(["a", "b"], [greedy(), constrained({"regex": "("})])
    assert not engine.decisions


def test_a_grammar_is_compiled_once_for_all_choices_and_later_requests(engine):
    with mock.patch.object(
        grammar_compiler, "_as_lark", wraps=grammar_compiler._as_lark
    ) as translation:
        engine.generate(["a", "b"], constrained({"choice": ["x", "y"]}, n=3))
    translation.assert_called_once()


def test_it_is_refused_without_a_tokenizer(tiny):
    with engines.make(tiny, skip_tokenizer_init=True) as engine:
        with pytest.raises(fnllm.InputError, match="structured_outputs needs a tokenizer"):
            engine.generate([STEM], constrained(LOOSE))
        config = engines.runner(engine).config
    with pytest.raises(fnllm.InputError, match="structured_outputs needs an Engine"):
        step.arrive(config, [STEM], constrained(LOOSE), eos_token_ids=[EOS])


def test_it_is_a_flag_and_a_field_of_a_row(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    flags = engines.options(tiny) | {"model": tiny, "input": source, "output": output, "seed": 0}
    flags["structured_outputs"] = json.dumps({"choice": ["flag"]})

    def generate(*names):
        schema = {"properties": dict.fromkeys(names, COMPACT["json"]["$defs"]["tag"])}
        schema |= {"type": "object", "required": ["a", "b"], "additionalProperties": False}
        rows = [
            {},
            {"structured_outputs": {"json": schema}},
            {"structured_outputs": {"regex": "("}},
        ]
        source.write_text("\n".join(json.dumps({"prompt": "Hi"} | x) for x in rows))
        return cli.main(["generate", *(f"--{name}={x}" for name, x in flags.items())])

    assert generate("a", "b") == 1
    rows = {x["id"]: x for x in map(json.loads, output.read_text().splitlines())}
    assert rows[0]["text"] == "flag"
    assert rows[0]["params"]["structured_outputs"] == {"choice": ["flag"]}
    assert list(json.loads(rows[1]["text"])) == ["a", "b"]
    assert "regex cannot be compiled" in rows[2]["error"]
    assert generate("b", "a") == 2  # Another order is another request, which cannot resume.


@pytest.fixture(scope="module")
def alone(tiny):
    return engines.Reference(tiny, **SMALL)


@pytest.mark.slow
class TestInASmallArena:
    @pytest.mark.parametrize("overlap", [False, True])
    @pytest.mark.parametrize("host_cache_bytes", [0, "4MiB"])
    def test_preemption(self, tiny, alone, overlap, host_cache_bytes):
        with engines.make(tiny, **SMALL, overlap=overlap, host_cache_bytes=host_cache_bytes) as x:
            decisions = run_all(x, alone)
            engines.assert_clean(x)
        assert ("suspended" if host_cache_bytes else "preempted") in {x.reason for x in decisions}

    @pytest.mark.parametrize("overlap", [False, True])
    @pytest.mark.parametrize("drafter", ["ngram", "model"])
    def test_speculation(self, tiny, alone, tmp_path, drafter, overlap):
        sizes = SMALL | {"speculative_tokens": 3, "host_cache_bytes": "4MiB", "overlap": overlap}
        draft_model = tiny if drafter == "model" else None
        with engines.make(tiny, **sizes, draft_model=draft_model, trace=tmp_path) as engine:
            verdicts = [x for x in run_all(engine, alone) if x.reason == "verified"]
            engines.assert_clean(engine)
        drafts, accepted = np.sum([(x.drafts, x.accepted) for x in verdicts], axis=0)
        assert 0 < accepted < drafts
        assert max(x.accepted for x in verdicts) > 1
        assert any(x.in_flight for x in verdicts) == overlap
        fnllm.assert_replays(tmp_path)

    @pytest.mark.parametrize("overlap", [False, True])
    @pytest.mark.parametrize("constraint", [DEAD_END, TOO_WIDE])
    def test_a_failure_behind_accepted_drafts(self, tiny, alone, constraint, overlap):
        sizes = SMALL | {"speculative_tokens": 3, "host_cache_bytes": "4MiB", "overlap": overlap}
        for letters in 10, 11, 12, 13:
            grammar = {"grammar": constraint["grammar"].replace("{12}", f"{{{letters}}}")}
            with engines.make(tiny, **sizes, draft_model=tiny) as engine:
                [out] = engine.generate([STEM], constrained(grammar, logit_bias={token("x"): 100}))
                assert any(x.accepted == 3 for x in engine.decisions)
            assert out.stop_reason.startswith("structured_outputs failed")
            alone.check(out)

    def test_prefill_workers(self, tiny, alone):
        prefill, given = workers.Prefill(tiny), {"transfer_timeout": 600, "overlap": True}
        given["prefill_workers"] = [prefill.address]
        with prefill.worker, engines.make(tiny, **workers.SIZES | given) as engine:
            decisions = run_all(engine, alone, workers.drain)
            workers.assert_clean(engine)
        assert "received" in {x.reason for x in decisions}

    def test_after_a_warm_up_nothing_is_compiled(self, tiny):
        with engines.make(tiny, **SMALL, speculative_tokens=3, host_cache_bytes="4MiB") as engine:
            engine.warm_up()
            programs = engines.runner(engine).executables
            assert all(
                x._compiled for x in [programs.mask_inputs, *programs.sample_masked.values()]
            )
            with engines.Compilations() as compilations:
                engine.generate(*zip(*VALID, *FREE, strict=True))
        assert compilations.count == 0
