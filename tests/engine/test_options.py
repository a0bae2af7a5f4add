import inspect

import jax
import numpy as np
import pytest

import fnllm
from fnllm import InputError, SamplingParams
from fnllm.config import options, validators
from tests import checkpoints, engines
from tests.checkpoints import BOS, EOS
from tests.engines import greedy, prompt


@pytest.mark.parametrize(
    ("given", "size"), [("8GiB", 2**33), ("1.5 mib", 3 * 2**19), ("2GB", 2 * 10**9), (4096, 4096)]
)
def test_sizes(given, size):
    assert options.parse({"kv_cache_memory_bytes": given}).kv_cache_memory_bytes == size


@pytest.mark.parametrize("name", ["kv_cache_memory_bytes", "host_cache_bytes"])
@pytest.mark.parametrize("given", [-1, "-1GiB", "8GiBs", "", 0.5, float("nan"), True, 2**70])
def test_bad_sizes(name, given):
    with pytest.raises(InputError, match=f"^{name} must be a size such as 8GiB.*$"):
        options.parse({name: given})


@pytest.mark.parametrize("zero", [0, "0GiB"])
def test_only_the_host_tier_can_be_empty(zero):
    assert options.parse({"host_cache_bytes": zero}).host_cache_bytes == 0
    with pytest.raises(InputError, match="from 1 B"):
        options.parse({"kv_cache_memory_bytes": zero})


@pytest.mark.parametrize("given", ["3, 1", [3, 1], (1.5, np.float32(0.5)), np.array([3, 1])])
def test_ratios(given):
    assert options.parse({"kv_pool_ratio": given}).kv_pool_ratio == (0.75, 0.25)


@pytest.mark.parametrize(
    "given", [[], [0, 0], [2, -1], "1,nan", "inf,1", [1e308, 1e308], "1;2", ["1"], [True], {1: 2}]
)
def test_bad_ratios(given):
    with pytest.raises(InputError, match="ratio must be finite numbers"):
        validators.check_ratio("ratio", given)


def test_other_spellings():
    parsed = options.parse(
        {"block_size": 32, "policy": "fnllm:static_batch", "dtype": jax.numpy.bfloat16}
    )
    assert (parsed.page_size, type(parsed.policy), parsed.dtype) == (32, fnllm.Policy, "bfloat16")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"max_num_seq": 1}, "unknown option 'max_num_seq'"),
        ({"block_size": 16}, "another name for page_size"),
        ({"dtype": "float64"}, "dtype must be"),
        ({"max_num_seqs": 0}, "max_num_seqs must be"),
        ({"snapshot_interval": 64}, "snapshot_interval has no effect with no recurrent layers"),
        ({"snapshot_offsets_from_start": 0}, "each of snapshot_offsets_from_start must be"),
        ({"snapshot_offsets_from_end": "2,x"}, "each of snapshot_offsets_from_end must be"),
        ({"snapshot_offsets_from_end": [*range(65)]}, "can have 64 offsets"),
        ({"speculative_tokens": 17}, "speculative_tokens must be"),
        ({"speculative_tokens": 2, "max_num_batched_tokens": 1}, "max_num_batched_tokens 1 leaves"),
        ({"speculative_budget": 8}, "speculative_budget has no effect"),
        ({"overlap": "no"}, "overlap must be"),
        ({"policy": "fastest"}, "policy must be max_utilization"),
        ({"eviction": "no_such_module:name"}, "cannot load eviction"),
        ({"kv_cache_memory_bytes": "lots"}, "such as 8GiB"),
        ({"kv_cache_memory_bytes": "900TiB"}, "bytes are free"),
        ({"kv_cache_memory_bytes": 100}, "too small"),
        ({"max_model_len": 5000}, "max_model_len .* to 4096"),
        ({"pages": 10}, "max_model_len is 2304, but .* holds 160 tokens"),
        (
            {"kernels": "pallas", "dtype": "float32"},
            "needs bfloat16 or float16 on an NVIDIA GPU",
        ),
    ],
)
def test_bad_options_are_refused_at_the_start(tiny, given, cause):
    with pytest.raises(InputError, match=cause):
        engines.make(tiny, **given)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"draft_model": 7}, "draft_model must be a Hub name or a folder"),
        ({"snapshot_interval": 8, "enable_prefix_caching": False}, "enable_prefix_caching off"),
    ],
)
def test_so_they_are_for_a_hybrid_model(granite, given, cause):
    with pytest.raises(InputError, match=cause):
        fnllm.Engine(granite, **given)


def test_a_draft_model_needs_drafts_and_a_checkpoint(tiny, tmp_path):
    with pytest.raises(InputError, match="draft_model has no effect with speculative_tokens 0"):
        fnllm.Engine(tiny, draft_model=tiny, speculative_tokens=0)
    with pytest.raises(InputError, match=r"draft_model: .*config\.json"):
        fnllm.Engine(tiny, draft_model=tmp_path)


@pytest.mark.slow
def test_an_unset_context_limit_is_lowered_to_the_cache(tiny, caplog):
    engine = engines.make(tiny, max_model_len=None, pages=10)
    assert (engine.max_model_len, engine.sizing.bound_by) == (160, "kv_cache_memory_bytes")
    assert "max_model_len is 160" in caplog.text
    with pytest.raises(InputError, match="leaves room for 159"):
        engine.submit(prompt(200))


@pytest.mark.slow
def test_a_request_beats_the_checkpoint_which_beats_the_engine(tmp_path):
    stated = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 3}
    folder = checkpoints.write(tmp_path, generation=stated)
    engine = engines.make(folder)
    [unset, explicit] = engine.generate([[5], [5]], [SamplingParams(), greedy(2, top_k=0)])
    [ignored] = engines.make(folder, generation_config="none").generate(
        [[5]], SamplingParams(max_tokens=1)
    )
    fields = [
        (p.temperature, p.top_k, p.top_p, p.max_tokens)
        for p in (unset.params, explicit.params, ignored.params)
    ]
    assert fields == [(0.6, 20, 1.0, 3), (0.0, 0, 1.0, 2), (1.0, 0, 1.0, 1)]


@pytest.mark.parametrize("eos", [EOS, 9])
@pytest.mark.slow
def test_either_eos_stops(tmp_path, eos):
    engine = engines.make(checkpoints.write(tmp_path, generation={"eos_token_id": [EOS, 9]}))
    stops, ignores = (greedy(5, logit_bias={eos: 100}, ignore_eos=x) for x in (False, True))
    stopped, went_on = engine.generate([[5], [5]], [stops, ignores])
    assert (stopped.token_ids, stopped.text) == ([eos], "")
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", None)
    assert (went_on.token_ids, went_on.finish_reason) == ([eos] * 5, "length")


def test_every_entry_point_has_transformers_token_ids(engine):
    messages, tools = [{"role": "user", "content": "abc é"}], [{"name": "f"}]
    tokenizer = engine.tokenizer

    def rendered(**keywords):
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, **keywords
        ).input_ids

    assert rendered().count(BOS) == tokenizer("abc").input_ids.count(BOS) == 1
    assert engine.generate("abc", greedy(1))[0].prompt_token_ids == tokenizer("abc").input_ids
    for form in messages, [messages]:
        assert engine.chat(form, greedy(1))[0].prompt_token_ids == rendered()
    [out] = engine.chat(messages, greedy(1), tools=tools, chat_template_kwargs={"name": "bot"})
    assert out.prompt_token_ids == rendered(tools=tools, name="bot") != rendered()
    engine.submit(messages, greedy(1))
    assert engines.drain(engine)[-1].completion.prompt_token_ids == rendered()


@pytest.mark.slow
def test_random_weights_and_no_tokenizer_need_only_a_config(tmp_path):
    for file in checkpoints.write(tmp_path).iterdir():
        if file.name != "config.json":
            file.unlink()
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        engines.make(tmp_path, load_format="dummy")
    engine = engines.make(tmp_path, load_format="dummy", skip_tokenizer_init=True)
    [out] = engine.generate([[5]], greedy(3))
    assert (len(out.token_ids), out.text) == (3, "")
    with pytest.raises(InputError, match="needs a tokenizer"):
        engine.generate("text")
    with pytest.raises(InputError, match="stop needs a tokenizer"):
        engine.generate([[5]], greedy(stop="x"))


def test_the_signature_shows_each_option_with_its_default():
    shown = inspect.signature(fnllm.Engine).parameters
    assert shown.keys() >= {"model", "weights", *options.names(options.EngineOptions)}
    assert shown["policy"].default == "max_utilization"
    assert shown["enable_prefix_caching"].default is True
