"""Which steps of an Engine run the programs with cascade attention."""

import dataclasses

import jax.numpy as jnp
import pytest

from experiments import shapes
from fnllm import step
from fnllm.config.static import Config
from fnllm.device import cascade
from fnllm.models.checkpoint import loader
from fnllm.models.weights import global_shapes
from fnllm.runtime import model_executables, model_runner
from fnllm.runtime.model_executables import ModelExecutables
from fnllm_kernels import Backend, Ragged
from tests import engines


@pytest.mark.slow
def test_only_steps_that_share_enough_pages_use_cascade_attention(tiny, reference, monkeypatch):
    chosen = []

    def record(config, runs, decisions):
        chosen.append((int(decisions.steps) > 1, cascade.use_cascade(config, runs, decisions)))
        return chosen[-1][1]

    for module in cascade, model_executables:
        monkeypatch.setattr(module, "supports_cascade", lambda config, runs: True)
    monkeypatch.setattr(model_runner, "use_cascade", record)
    with engines.make(tiny, max_num_seqs=3, max_model_len=256) as engine:
        config = engines.runner(engine).config.device
        monkeypatch.setattr(
            cascade, "LEAST_SAVED_BYTES", config.layout.bytes_of((8,), config.dtype)
        )
        for prefix, expected in (0, False), (3 * engines.PAGE, False), (8 * engines.PAGE, True):
            chosen.clear()
            common = engines.prompt(prefix, seed=prefix)
            prompts = [common + engines.prompt(140 - prefix, seed) for seed in (1, 2, 3)]
            outs = engine.generate(prompts, engines.greedy(9))
            assert {burst for burst, shares in chosen if shares} == (
                {False, True} if expected else set()
            )
    reference.check(outs[-1])


@pytest.mark.slow
def test_only_the_cascade_programs_have_the_launch_for_prefixes(tmp_path):
    model = loader.read_model(shapes.write_config("Qwen3-0.6B", tmp_path, 2))
    sizes = {"max_model_len": 4096, "max_num_seqs": 64, "max_num_batched_tokens": 64}
    config = step.configure(model, global_shapes(model, jnp.bfloat16), page_size=64, **sizes)
    device = dataclasses.replace(config.device, backend=Backend.PALLAS)
    made = ModelExecutables(Config(dataclasses.replace(config.scheduler, burst=2), device))

    def kernels(executable):
        text = executable._traced.lower(lowering_platforms=("cuda",)).as_text()
        return text.count("custom_call @mosaic_gpu")

    assert {key for key in made.burst if key[2]} == {(64, True, True), (64, False, True)}
    assert kernels(made.forward(64, True)) == kernels(made.forward(64, False)) + 1
    assert kernels(made.burst[64, True, True]) == kernels(made.burst[64, True, False]) + 1


@pytest.mark.slow
def test_copies_of_a_prompts_last_page_have_one_id_if_they_hold_the_same(tiny):
    page = engines.PAGE
    start, other_start, end, other_end = (engines.prompt(page, seed) for seed in range(4))
    prompts = [start + end] * 2 + [start + other_end] * 2 + [other_start + end]
    prompts += [start + end[:-3]] * 2  # Each fills the page with its own samples.
    prompts += [start + end + [7]] * 2  # Their last page is not full yet.
    with engines.make(tiny, max_num_seqs=len(prompts), overlap=False) as engine:
        for seed, prompt in enumerate(prompts):
            engine.submit(prompt, engines.greedy(40, temperature=2, seed=seed))
        runner, row = engines.runner(engine), jnp.arange(len(prompts))
        while runner.device.sequences.computed[row].min() < 2 * page:
            engine.step()
        device = runner.device
        runs = Ragged(row, device.sequences.computed[row], jnp.ones_like(row))
        ids = cascade.page_ids(runner.config.device.layout, device, runs)[row, :3]
        tables, arena = device.tables[0][row, :3], device.arena
    assert len({*tables[:7, 1].tolist()}) == 7
    assert [ids[:, 1].tolist().index(x) for x in ids[:7, 1].tolist()] == [0, 0, 2, 2, 4, 5, 6]
    assert (ids[:, ::2] == tables[:, ::2]).all()
    assert (arena[ids[:, 1]] == arena[tables[:, 1]]).all()
