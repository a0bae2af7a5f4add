"""How far Tunix's own logprobs are from the sampler's, in each step of its GRPO learner.

python -m experiments.importance_ratio.tunix_grpo --actor tunix --dtype bfloat16
"""

import functools
import tempfile
from typing import Any

import jax
import numpy as np
import optax
import transformers
import tunix
from absl import app, flags, logging
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params as llama_params

from fnllm.integrations.tunix import TunixActor, TunixRollout
from fnllm.models.checkpoint import hub

PROMPTS = ["The capital of France is", "Once upon a time,", "Pick a number:", "1, 2, 3,"]


def one_device() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))


def make_cluster(
    actor: nnx.Module,
    tokenizer: Any,
    rollout_engine: Any,
    rollout_config: tunix.RolloutConfig,
    learning_rate: float = 1e-6,
    reference: nnx.Module | None = None,
    **options: Any,
) -> tunix.RLCluster:
    meshes = dict.fromkeys(tunix.Role, one_device())
    training = tunix.RLTrainingConfig(
        actor_optimizer=optax.adam(learning_rate), eval_every_n_steps=1000, max_steps=2
    )
    config = tunix.ClusterConfig(
        role_to_mesh=meshes,
        rollout_engine=rollout_engine,
        training_config=training,
        rollout_config=rollout_config,
        **options,
    )
    return tunix.RLCluster(
        actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=config
    )


def distinct_characters(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [float(len(set(x))) for x in completions]


def train(cluster: tunix.RLCluster, beta: float = 0.0) -> dict[str, np.ndarray]:
    """Takes two steps. Returns the mean and the maximum of each step's absolute log ratio."""
    config = tunix.GRPOConfig(num_generations=4, beta=beta, use_rollout_logps=True)
    learner = tunix.GRPOLearner(cluster, config, distinct_characters)
    learner.train([{"prompts": np.array(x)} for x in (PROMPTS[:2], PROMPTS[2:])])
    history = cluster.actor_trainer.metrics_logger.get_metric_history
    extremes = [history("actor", f"is_ratio/{x}", "train") for x in ("min", "max")]
    mean = history("actor", "log_ratio/abs_mean", "train")
    return {"mean": mean, "max": np.abs(np.log(extremes)).max(axis=0)}


def common_fields(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    """What the configs of Tunix's Llama and Qwen have in common."""
    return {
        "num_layers": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "embed_dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "num_heads": config.num_attention_heads,
        "head_dim": config.head_dim,
        "num_kv_heads": config.num_key_value_heads,
        "rope_theta": config.rope_parameters["rope_theta"],
        "norm_eps": config.rms_norm_eps,
    }


def tunix_llama(name: str, dtype: str) -> nnx.Module:
    """It computes in the type of its weights."""
    folder, config = hub.find(name, weights=True), transformers.AutoConfig.from_pretrained(name)
    own = llama.ModelConfig(**common_fields(config), weight_tying=config.tie_word_embeddings)
    mesh = one_device()
    return llama_params.create_model_from_safe_tensors(str(folder), own, mesh, np.dtype(dtype))


def main(_: list[str]) -> None:
    name, dtype = MODEL.value, DTYPE.value
    rollout: Any = functools.partial(TunixRollout, kv_cache_memory_bytes="256MiB")
    if ACTOR.value == "fnllm":
        actor = TunixActor.from_pretrained(name, dtype=dtype)
    else:
        # Tunix's Llama uses this base whatever its config says, so the sampler must use it too.
        folder = tempfile.TemporaryDirectory()
        llama_config = transformers.AutoConfig.from_pretrained(name)
        llama_config.rope_parameters["rope_theta"] = 1e6
        llama_config.save_pretrained(folder.name)
        rollout = functools.partial(rollout, model=folder.name, skip_tokenizer_init=True)
        actor = tunix_llama(name, dtype)
    config = tunix.RolloutConfig(
        max_tokens_to_generate=32,
        max_prompt_length=8,
        kv_cache_size=128,
        temperature=0.8,
        data_type=np.dtype(dtype),
        return_logprobs=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    cluster = make_cluster(actor, tokenizer, rollout, config)
    for step, (mean, most) in enumerate(zip(*train(cluster).values(), strict=True)):
        print(f"step {step}: |log ratio| has mean {mean:.1e} and maximum {most:.1e}")


if __name__ == "__main__":
    MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama.")
    DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "To compute in.")
    ACTOR = flags.DEFINE_enum("actor", "fnllm", ["fnllm", "tunix"], "Whose model is trained.")
    logging.set_verbosity(logging.WARNING)
    app.run(main)
