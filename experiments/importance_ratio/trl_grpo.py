"""How far TRL's own logprobs are from the sampler's, in each step of its GRPO trainer.

python -m experiments.importance_ratio.trl_grpo --dtype bfloat16
"""

import tempfile
from typing import Any

import datasets
import torch
import trl
from absl import app, flags

from fnllm.integrations.trl import TrlRollout

PROMPTS = ["The capital of France is", "Once upon a time,", "Pick a number:", "1, 2, 3,"]


class MeasuringTrainer(trl.GRPOTrainer):
    """Keeps the absolute log importance ratio of each step's sampled tokens."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.log_ratios: list[torch.Tensor] = []

    def _send_telemetry(self) -> None:
        """Sends none."""

    def _compute_loss(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        mask = torch.cat([inputs["prompt_mask"], sampled := inputs["completion_mask"]], dim=1)
        with torch.no_grad():
            own, *_ = self._get_per_token_logps_and_entropies(model, ids, mask, sampled.shape[1])
        self.log_ratios.append((own - inputs["sampling_per_token_logps"])[sampled.bool()].abs())
        return super()._compute_loss(model, inputs)


def distinct_characters(completions: list[Any], **_: Any) -> list[float]:
    return [float(len(set(str(x)))) for x in completions]


def make_trainer(
    model: Any, rollout: TrlRollout, folder: str, peft_config: Any = None, **config: Any
) -> MeasuringTrainer:
    defaults = {
        "max_steps": 2,
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 32,
        "temperature": 0.8,
        "bf16": False,
        "pad_to_multiple_of": None,
        "use_cpu": not torch.cuda.is_available(),
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return MeasuringTrainer(
        model=model,
        reward_funcs=distinct_characters,
        args=trl.GRPOConfig(folder, **defaults | config),
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS}),
        rollout_func=rollout,
        peft_config=peft_config,
    )


def main(_: list[str]) -> None:
    sizes = {"max_model_len": 128, "kv_cache_memory_bytes": "256MiB"}
    with tempfile.TemporaryDirectory() as folder, TrlRollout(dtype=DTYPE.value, **sizes) as rollout:
        # The master weights are float32, and `bf16` is mixed precision.
        config = {"bf16": DTYPE.value == "bfloat16", "model_init_kwargs": {"dtype": "float32"}}
        trainer = make_trainer(MODEL.value, rollout, folder, **config)
        trainer.train()
    for step, x in enumerate(trainer.log_ratios):
        print(f"step {step}: |log ratio| has mean {x.mean():.1e} and maximum {x.max():.1e}")


if __name__ == "__main__":
    MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "Name or folder.")
    DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "To compute in.")
    app.run(main)
