"""The `drafter` option: a user's own, and a checkpoint's head for multi-token prediction."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnllm
from fnllm import step
from fnllm.device import drafters
from fnllm.models import mtp, registry
from fnllm.models.checkpoint import loader
from fnllm_kernels import dequantize
from tests import checkpoints, engines, traces
from tests.engines import SMALL, TWO_TOKENS, greedy, prompt

SIZES = SMALL | {"speculative_tokens": 3, "num_scheduler_steps": 1}


def repeat(config, weights, device, row, room, greedy):
    """Guesses the last token twice, and then one that does not exist. It also spoils all it can."""
    last = device.sequences.tokens[row, device.sequences.length[row] - 1]
    spoilt = jax.tree.map(jnp.zeros_like, device)
    return spoilt, jnp.stack([last, last, last + checkpoints.VOCAB], axis=1)


def with_head(folder, model_type):
    checkpoints.write(folder, model_type=model_type)
    sources = registry.weight_sources(mtp.head_of(loader.read_model(folder)))
    shapes = {
        name if name.startswith("mtp.") else f"model.{name}": shape
        for source in jax.tree.leaves(sources)
        for name, shape in source.shapes.items()
        if name != "lm_head.weight"
    }
    file = folder / "model.safetensors"
    save_file(load_file(file) | checkpoints.drawn(model_type, shapes), file)
    return folder


def verdicts(engine):
    return [(x.drafts, x.accepted) for x in engine.decisions if x.reason == "verified"]


@pytest.mark.slow
def test_a_users_drafter_changes_no_bit(tiny, tmp_path):
    params = greedy(40, temperature=4, logprobs=2, **TWO_TOKENS)
    with engines.make(tiny, **SIZES, drafter=fnllm.Drafter(repeat), trace=tmp_path) as engine:
        [out] = engine.generate([prompt(20)], params)
        assert {(2, 0), (2, 1), (2, 2)} <= set(verdicts(engine))
        assert max(verdicts(engine)) == (2, 2)
    traces.check(engine, tmp_path)
    engines.Reference(tiny, **SMALL).check(out)


@pytest.mark.slow
def test_a_hybrids_head_changes_no_bit(tmp_path):
    folder = with_head(tmp_path, "qwen3_5_text")
    prompts = [prompt(30), prompt(30) + prompt(9, 1), [5]]
    params = [greedy(30, temperature=t, seed=t, **TWO_TOKENS) for t in (4, 0, 1)]
    sizes = engines.options(folder, **SIZES) | {"kv_cache_memory_bytes": "4MiB", "overlap": True}
    with fnllm.Engine(folder, **sizes, drafter="mtp") as engine:
        outs = engine.generate(prompts, params)
        assert {(3, 0), (3, 3)} <= set(verdicts(engine))
        engines.assert_clean(engine)
        weights = fnllm.load(folder)[1]
        engine.update_params(weights := weights | {"head": -weights["head"]})
        assert_drafts_with(engine, weights["head"])
    engines.Reference(folder, **SMALL).check(*outs)
    with fnllm.Engine(folder, weights=weights, **sizes, drafter="mtp") as engine:
        assert_drafts_with(engine, weights["head"])


def assert_drafts_with(engine, lm_head):
    copy = engines.runner(engine).weights["draft"]["head"]
    np.testing.assert_allclose(dequantize(copy, jnp.float32), lm_head, atol=0.01)


def test_refusals(tiny, qwen3_5):
    own = fnllm.Drafter(repeat)
    for options, message in [
        ({"drafter": "mtp"}, "needs a model with a head"),
        ({"drafter": "eagle"}, "drafter must be mtp, a fnllm.Drafter"),
        ({"drafter": own, "draft_model": tiny}, "not both"),
        ({"drafter": own, "speculative_tokens": 0}, "drafter has no effect"),
        ({"drafter": own, "speculative_history": 4}, "no effect with drafter"),
    ]:
        with pytest.raises(fnllm.InputError, match=message):
            fnllm.Engine(tiny, **options)
    with pytest.raises(fnllm.InputError, match=r"has no tensor mtp\."):
        fnllm.Engine(qwen3_5, drafter="mtp")


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"propose": lambda *args: repeat(*args)[1]}, "must return both device and the drafts"),
        ({"propose": lambda c, w, d, row, *_: (d, row)}, r"shape \(4, 3\): it gave int32\[4\]"),
        ({"offer": lambda config, device, row: row / 2}, "offer must return integers"),
        ({"observe": lambda c, w, device, hidden: ()}, "observe must return all of device"),
        ({"observe": lambda c, w, d, hidden: d._replace(drafter=1)}, r"from \(\) into int32"),
    ],
)
def test_a_faulty_drafter_is_refused_at_the_start(tiny, functions, message):
    with pytest.raises(fnllm.InputError, match=message):
        engines.make(tiny, **SIZES, drafter=fnllm.Drafter(repeat)._replace(**functions))


@pytest.mark.oracle
def test_drafts_match_transformers(tmp_path):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    from transformers.modeling_layers import MtpModel

    folder, ids = with_head(tmp_path, "deepseek_v3"), prompt(21)
    (model, weights), (head, own) = (
        fnllm.load(folder),
        loader.read(folder, np.dtype("f"), None, None, mtp=True),
    )
    weights |= {"draft": own}
    sizes = {"max_model_len": 48, "max_num_seqs": 1, "max_num_batched_tokens": 8}
    config = step.configure(
        model, weights, **sizes, drafter="mtp", draft_model=head, speculative_tokens=3
    )
    events = step.arrive(config, [ids], greedy(24, temperature=4, **TWO_TOKENS), eos_token_ids=[])
    advance, state, accepted = jax.jit(functools.partial(step.step, config)), step.init(config), 0
    for i in range(10):  # Chunks of the prompt, and then drafts that are accepted and rejected.
        state, out = advance(weights, state, events if i == 0 else None)
        accepted += int((out.token[1:] >= 0).sum())
    device = state.device
    assert accepted and not device.sequences.done[0]
    known = device.sequences.tokens[0, : device.sequences.length[0]].tolist()
    row = jnp.zeros(1, jnp.int32)
    _, [drafts] = drafters.MTP.propose(config.device, weights, device, row, row + 3, True)

    main = transformers.AutoModelForCausalLM.from_pretrained(folder)
    main._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{len(model.layers)}.*"]
    theirs, expected = MtpModel.from_pretrained(main), []
    lm_head = dequantize(own["head"], jnp.float32)[: checkpoints.VOCAB]
    np.testing.assert_allclose(lm_head, main.lm_head.weight.detach(), atol=0.01)
    with torch.no_grad():
        hidden = main.model(torch.tensor([known[:-1]])).last_hidden_state
        for i in range(3):  # The one head goes on from its own output.
            following = torch.tensor([known[1:] + expected])
            positions = 1 + torch.arange(following.shape[1])[None]
            states = theirs.forward_layer(0, hidden, positions, None, input_ids=following)
            if i == 0:
                np.testing.assert_allclose(device.drafter[0], states[0, -1], atol=1e-3)
            expected.append(int((lm_head @ states[0, -1].numpy()).argmax()))
            hidden = torch.cat([hidden, states[:, -1:]], dim=1)
    assert drafts.tolist() == expected
