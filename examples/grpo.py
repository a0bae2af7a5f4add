"""Multi-turn GRPO with a KL term, on a LoRA adapter: the model learns to use a calculator.

python -m examples.grpo --output grpo

Run the same command again to resume. Each step's randomness depends only on the seed and the step's
number, so on a CPU a resumed run has the bits of a run that was never stopped.
"""

import functools
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, flags, logging
from jaxtyping import Array, Bool, Float32, Int32, PyTree
from matplotlib.figure import Figure

import fnllm
from examples.calculator import Episode, Problem, run_episodes

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
OUTPUT = flags.DEFINE_string("output", "grpo", "The folder for checkpoints, curve and adapter.")
STEPS = flags.DEFINE_integer("steps", 12, "Batches of episodes.", lower_bound=1)
PROMPTS = flags.DEFINE_integer("prompts", 4, "In a batch.", lower_bound=1, upper_bound=1000)
GROUP = flags.DEFINE_integer("group", 4, "Episodes of each prompt.", lower_bound=2)
EPOCHS = flags.DEFINE_integer("epochs", 1, "Updates on each batch.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 1e-3, "Of Adam.", lower_bound=0)
KL_WEIGHT = flags.DEFINE_float("kl_weight", 0.02, "Of the KL from the base model.", lower_bound=0)
EVALUATE_EVERY = flags.DEFINE_integer("evaluate_every", 4, "In steps.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "The same seed gives the same curve.", lower_bound=0)
# A run can resume only with the values that it started with.
SETTINGS = MODEL, PROMPTS, GROUP, EPOCHS, LEARNING_RATE, KL_WEIGHT, EVALUATE_EVERY, SEED

BUCKETS = 72, 88, 128  # A group is padded to one of these lengths, and each is compiled once.
CLIP, RANK, HELD_OUT = 0.2, 8, 64

Curve = list[dict[str, float]]  # The metrics of each step, from step 0.


class TrainState(NamedTuple):
    adapter: PyTree
    optimizer: optax.OptState


class Group(NamedTuple):
    """The episodes of one prompt, which make one micro-batch."""

    tokens: Int32[Array, "group bucket"]
    mask: Bool[Array, "group bucket"]  # The model's own tokens, and not the calculator's.
    sampled_logprobs: Float32[Array, "group bucket"]
    reference_logprobs: Float32[Array, "group bucket"]
    advantage: Float32[Array, "group 1"]


def make_group(engine: fnllm.Engine, episodes: list[Episode]) -> Group:
    longest = max(len(x.tokens) for x in episodes)
    bucket = min(x for x in BUCKETS if x >= longest)

    def padded(rows: list[list], dtype: type) -> np.ndarray:
        return np.array([row + [0] * (bucket - len(row)) for row in rows], dtype)

    tokens, rewards = [x.tokens for x in episodes], np.float32([[x.reward] for x in episodes])
    mask = padded([x.mask for x in episodes], bool)
    # With no adapter, the Engine is the reference model.
    reference = mask * padded([[0.0, *x] for x in engine.score(tokens)], np.float32)
    sampled = padded([x.logprobs for x in episodes], np.float32)
    advantage = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return Group(padded(tokens, np.int32), mask, sampled, reference, advantage)


def grpo_loss(group: Group, logprobs: Array) -> tuple[Array, Any]:
    """Summed over the sampled tokens. Also the KL's sum, and the ratio's distance from 1."""
    ratio = jnp.exp(logprobs - group.sampled_logprobs)
    clipped = jnp.clip(ratio, 1 - CLIP, 1 + CLIP)
    gain = jnp.minimum(ratio * group.advantage, clipped * group.advantage)
    log_ratio = group.reference_logprobs - logprobs
    kl = jnp.expm1(log_ratio) - log_ratio  # An estimate that is never negative.
    loss = jnp.sum(KL_WEIGHT.value * kl - gain, where=group.mask)
    return loss, (kl.sum(), jnp.abs(ratio - 1).max())


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def add_gradient(model: Any, weights: PyTree, adapter: PyTree, group: Group, total: PyTree) -> Any:
    print(f"compiling the gradient for {group.tokens.shape[1]} tokens", flush=True)

    def loss(adapter: PyTree) -> tuple[Array, Any]:
        given = functools.partial(grpo_loss, group), model, weights, group.tokens, group.mask
        return fnllm.fused_loss(*given, adapter=adapter, has_aux=True)

    grads, metrics = jax.grad(loss, has_aux=True)(adapter)
    return jax.tree.map(jnp.add, total, grads), metrics


def make_optimizer() -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(LEARNING_RATE.value))


@functools.partial(jax.jit, donate_argnums=0)
def apply_gradient(state: TrainState, total: PyTree, num_tokens: int) -> TrainState:
    mean = jax.tree.map(lambda x: x / num_tokens, total)
    updates, optimizer = make_optimizer().update(mean, state.optimizer)
    return TrainState(optax.apply_updates(state.adapter, updates), optimizer)


def train_on(
    model: Any, weights: PyTree, state: TrainState, groups: list[Group]
) -> tuple[TrainState, float]:
    """Also returns the sampled policy's KL from the reference, per token."""
    num_tokens = sum(int(x.mask.sum()) for x in groups)
    kl = 0.0
    for epoch in range(EPOCHS.value):
        total = jax.tree.map(jnp.zeros_like, state.adapter)
        for group in groups:
            total, (kl_sum, off_policy) = add_gradient(model, weights, state.adapter, group, total)
            if epoch == 0:
                assert off_policy == 0, "an on-policy ratio is exactly 1"
                kl += float(kl_sum) / num_tokens
        state = apply_gradient(state, total, num_tokens)
    return state, kl


def split_problems() -> tuple[list[Problem], list[Problem]]:
    """Those to train on, and those to hold out. No two have the same factors, in either order."""
    rng = np.random.default_rng(SEED.value)
    factors = rng.permuted(rng.permutation(list(itertools.combinations(range(11, 100), 2))), axis=1)
    problems = [Problem(a, b, int(rng.integers(11, 100))) for a, b in factors.tolist()]
    return problems[HELD_OUT:], problems[:HELD_OUT]


def sample_groups(engine: fnllm.Engine, problems: list[Problem], step: int) -> list[list[Episode]]:
    rng, size = np.random.default_rng([SEED.value, step]), GROUP.value
    chosen = rng.choice(len(problems), PROMPTS.value, replace=False).repeat(size)
    seeds = rng.integers(2**53, size=len(chosen)).tolist()
    episodes = run_episodes(engine, [problems[i] for i in chosen], seeds, 1.0, "policy")
    return [episodes[i : i + size] for i in range(0, len(episodes), size)]


def share_solved(episodes: list[Episode]) -> float:
    return sum(x.is_solved for x in episodes) / len(episodes)


def save(checkpoints: ocp.CheckpointManager, step: int, state: TrainState, curve: Curve) -> None:
    """Orbax writes in the background, and a checkpoint counts only once it is complete."""
    run = {"settings": {x.name: x.value for x in SETTINGS}, "curve": list(curve)}
    items = {"state": ocp.args.StandardSave(state), "run": ocp.args.JsonSave(run)}
    checkpoints.save(step, args=ocp.args.Composite(**items))


def restore(checkpoints: ocp.CheckpointManager, initial: TrainState) -> tuple[TrainState, Curve]:
    if (step := checkpoints.latest_step()) is None:
        return initial, []
    run = checkpoints.restore(step, args=ocp.args.Composite(run=ocp.args.JsonRestore())).run
    for flag in SETTINGS:
        if (old := run["settings"][flag.name]) != flag.value:
            raise app.UsageError(f"the run in {OUTPUT.value} has --{flag.name}={old}")
    if step > STEPS.value:
        raise app.UsageError(f"the run in {OUTPUT.value} has already taken {step} steps")
    print(f"resuming after step {step}", flush=True)
    items = ocp.args.Composite(state=ocp.args.StandardRestore(initial))
    return checkpoints.restore(step, args=items).state, run["curve"]


def plot(curve: Curve, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    solved, kl = figure.subplots(1, 2)
    lines = (solved, "solved", "training"), (solved, "held_out", "held out, greedy"), (kl, "kl", "")
    for axes, name, label in lines:
        points = {step: x[name] for step, x in enumerate(curve) if name in x}
        axes.plot(list(points), list(points.values()), ".-", label=label)
    solved.set(xlabel="step", ylabel="share of problems solved", ylim=(0, 1.02))
    kl.set(xlabel="step", ylabel="KL from the base model, per token")
    solved.legend()
    figure.savefig(path)


def main(_: list[str]) -> None:
    folder, (training, held_out) = Path(OUTPUT.value).resolve(), split_problems()
    model, weights = fnllm.load(MODEL.value)
    adapter = fnllm.init_adapter(model, jax.random.key(SEED.value), rank=RANK)
    keep = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    sizes = {"max_model_len": BUCKETS[-1], "kv_cache_memory_bytes": "256MiB"}
    lora = {"max_loras": 1, "max_lora_rank": RANK}
    with ocp.CheckpointManager(folder / "checkpoints", options=keep) as checkpoints:
        state, curve = restore(checkpoints, TrainState(adapter, make_optimizer().init(adapter)))
        # The checkpoint's own top-k and penalties would make the sampler another policy.
        with fnllm.Engine(
            model, weights=weights, generation_config="none", **sizes, **lora
        ) as engine:
            engine.update_params(state.adapter, adapter="policy")
            for step in range(len(curve), STEPS.value + 1):
                metrics = {}
                if step > 0:
                    episodes = sample_groups(engine, training, step)
                    groups = [make_group(engine, x) for x in episodes]
                    state, kl = train_on(model, weights, state, groups)
                    engine.update_params(state.adapter, adapter="policy")
                    metrics = {"solved": share_solved([*itertools.chain(*episodes)]), "kl": kl}
                if step % EVALUATE_EVERY.value == 0:
                    greedy = run_episodes(engine, held_out, [0] * HELD_OUT, 0.0, "policy")
                    metrics["held_out"] = share_solved(greedy)
                curve.append(metrics)
                save(checkpoints, step, state, curve)
                print(f"step {step}:", *(f"{x} {y:.3f}" for x, y in metrics.items()), flush=True)

    fnllm.save_adapter(folder / "adapter", model, state.adapter)
    (folder / "curve.json").write_text(json.dumps(curve))
    plot(curve, folder / "curve.png")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
