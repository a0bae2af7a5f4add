"""LoRA adapters in the Engine. There are two slots for them, of rank 8."""

import json

import pytest

import fnllm
from fnllm import cli
from tests import adapters, engines, traces
from tests.engines import SMALL, bits, completions, drain, greedy, prompt

pytestmark = pytest.mark.slow

SIZES = SMALL | {"max_loras": 2, "max_lora_rank": 8, "host_cache_bytes": "4MiB"}
STEM = prompt(50)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root, kinds = tmp_path_factory.mktemp("adapters"), [{}, {"rank": 8}, {"targets": ["v_proj"]}]
    return [str(adapters.write(root / str(i), tiny, seed=i, **x)) for i, x in enumerate(kinds)]


@pytest.fixture
def engine(tiny):
    with engines.make(tiny, **SIZES) as made:
        yield made
        engines.assert_clean(made)


def about(engine, reason):
    return [x for x in engine.decisions if x.reason == reason]


@pytest.mark.parametrize("overlap", [False, True])
def test_bits_depend_on_a_requests_own_adapter_alone(tiny, folders, tmp_path, overlap):
    chosen = [*folders, None, *reversed(folders)]
    prompts = [STEM[: 20 + i % 3] for i in range(len(chosen))]
    params = greedy(12, temperature=0.8, logprobs=2)
    with engines.make(tiny, **SIZES, overlap=overlap, trace=tmp_path) as engine:
        outs = engine.generate(prompts, params, adapter=chosen)
        sequences = [x.prompt_token_ids + x.token_ids for x in outs]
        scores = engine.score(sequences, adapter=chosen)
        assert {x.slot for x in about(engine, "loaded")} == {0, 1}
        engines.assert_clean(engine)
    traces.check(engine, tmp_path)
    assert [x.adapter for x in outs] == chosen
    assert [x[-12:] for x in scores] == [x.logprobs for x in outs]
    assert len({tuple(x.logprobs) for x in outs}) == 6  # One pair asks the same.
    engines.Reference(tiny, **SMALL).check(outs[3])
    engines.Reference(tiny, **SMALL, max_loras=1).check(*outs)


def test_loading_compiles_nothing(engine, folders):
    engine.generate([STEM], greedy(), adapter=folders[0])
    with engines.Compilations() as compilations:
        for folder in *folders, None:
            engine.generate([STEM], greedy(), adapter=folder, cache_salt="new")
    assert (compilations.count, len(about(engine, "loaded"))) == (0, 3)


@pytest.mark.parametrize("through_the_tier", [False, True])
def test_no_hit_crosses_adapters_or_their_versions(
    engine, tiny, tmp_path, folders, through_the_tier
):
    def run(adapter):
        if through_the_tier:
            engine.generate([prompt(190, 1), prompt(190, 2)], greedy(1), cache_salt=str(len(runs)))
        runs.append(engine.generate([STEM], greedy(), adapter=adapter)[0])
        return runs[-1].cached_tokens

    runs, name = [], adapters.write(tmp_path / "name", tiny, seed=0)
    assert [run(None), run(folders[0]), run(folders[1]), run(name)] == [0, 0, 0, 49]
    assert any(x.restored for x in engine.decisions) == through_the_tier
    assert run(adapters.write(name, tiny, seed=9)) == 0
    assert runs[1].logprobs == runs[3].logprobs != runs[4].logprobs


def test_a_request_keeps_the_adapter_that_it_was_submitted_with(engine, tiny, tmp_path, folders):
    name = adapters.write(tmp_path / "name", tiny, seed=0)
    engine.submit(STEM, greedy(), adapter=name)
    adapters.write(name, tiny, seed=9)
    [out] = completions(drain(engine)).values()
    assert out.logprobs == engine.generate([STEM], greedy(), adapter=folders[0])[0].logprobs


def test_queued_requests_share_one_copy_of_an_adapter(engine, tiny, tmp_path):
    names = [adapters.write(tmp_path / str(i), tiny, seed=i) for i in range(9)]
    ids = [engine.submit([3], greedy(), adapter=name) for name in names * 3]
    assert len({id(x.adapter.weights) for x in engine._core.table._queued.values()}) == len(names)
    for request_id in ids:
        engine.cancel(request_id)


def test_the_adapter_ledger_binds_and_a_steady_flow_starves_no_one(engine, folders):
    new, patience = 4, engines.runner(engine).config.scheduler.adapter_patience
    for step in range(200):
        if step % 2 == 0 and len(engine._client._submitted) < 4:
            engine.submit([5 + step], greedy(3 * new), adapter=folders[0])
        if step == 0:
            engine.submit([3], greedy(190), adapter=folders[1])
        if step == 3:
            engine.submit([4], greedy(1), request_id="late", adapter=folders[2])
        if any(x.request_id == "late" for x in engine.step()):
            break
    records = [(x.reason, x.ledger) for x in engine.decisions if x.request_id == "late"]
    assert records[0] == ("skipped", "adapters")
    assert records[-3:] == [("short", "adapters"), ("started", "kv"), ("loaded", "adapters")]
    assert patience < step - 3 <= patience + 3 * new
    drain(engine)


@pytest.mark.parametrize(("ledger", "lengths"), [("slots", [1] * 5), ("kv", [150, 150])])
def test_the_slots_and_self_kv_bind(engine, ledger, lengths):
    engine.generate([prompt(n, seed) for seed, n in enumerate(lengths)], greedy())
    last = f"request-{len(lengths) - 1}"
    assert [
        (x.ledger, x.need > x.free) for x in about(engine, "short") if x.request_id == last
    ] == [(ledger, True)]


def test_a_bad_adapter_is_refused_and_disturbs_no_one(engine, tiny, tmp_path, folders):
    engine.submit(STEM, greedy(), adapter=folders[0])
    engine.step()
    for adapter, cause in [
        (adapters.write(tmp_path / "wide", tiny, rank=9), "rank 9, but max_lora_rank is 8"),
        (adapters.write(tmp_path / "dora", tiny, use_dora=True), "use_dora"),
        (tiny, "adapter_config.json"),
        (7, "adapter must be"),
        ("", "adapter must be"),
        (folders[:2], "1 prompts, but 2 adapters"),
    ]:
        with pytest.raises(fnllm.InputError, match=cause):
            engine.generate([STEM], greedy(), adapter=adapter)
    [out] = completions(drain(engine)).values()
    assert bits(out) == bits(engine.generate([STEM], greedy(), adapter=folders[0])[0])
    with engines.make(tiny, **SMALL) as plain, pytest.raises(fnllm.InputError, match="max_loras"):
        plain.generate([STEM], adapter=folders[0])


def test_rows_of_a_file_name_their_adapters(tiny, tmp_path, folders, capsys):
    own = adapters.write(tmp_path / "own", tiny, seed=1, rank=8)
    rows = [{"prompt": "a", "adapter": x} for x in (None, str(own), folders[1], str(tiny))]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = engines.options(tiny, **SIZES) | {"model": tiny, "adapter": folders[0], "max_tokens": 3}
    flags |= {"temperature": 0, "input": source, "output": (output := tmp_path / "out.jsonl")}
    command = ["generate", *(f"--{name}={value}" for name, value in flags.items())]
    assert cli.main(command) == 1
    results = sorted(map(json.loads, output.read_text().splitlines()), key=lambda x: x["line"])
    assert [x.get("adapter") for x in results] == [folders[0], str(own), folders[1], None]
    assert results[0]["logprobs"] != results[1]["logprobs"] == results[2]["logprobs"]
    adapters.write(own, tiny, seed=2)
    assert cli.main(command) == 2  # Its results are not those of the adapter that is there now.
    assert "out.jsonl" in capsys.readouterr().err.splitlines()[-1]
