"""The trainer to beat: transformers' model with each layer and the loss compiled, and fused Adam.

It accumulates gradients over passes, recomputes nothing, and forms only the scored tokens' logits.
"""

import copy
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from experiments import shapes
from experiments.benchmark.baselines.torch_stack import leaving_nothing
from experiments.benchmark.rl.rollout import TEMPERATURE
from experiments.benchmark.rl.training import LEARNING_RATE, ROUNDS, Step

PASS_TOKENS = 16384
ATTENTION = SDPBackend.CUDNN_ATTENTION  # The fastest of SDPA's kernels on Hopper.


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.b(self.a(x))


@leaving_nothing()
def time_step(step: Step, autocast: bool) -> tuple[float, float]:
    """The seconds of a gradient and an update of float32 weights, and the peak GiB.

    Without `autocast` the model is a bfloat16 copy of the weights, as in FSDP's mixed precision.
    """
    torch.cuda.reset_peak_memory_stats()
    model, (rows, length) = _make_model(step), step.batch
    trained = masters = [x for x in model.parameters() if x.requires_grad]
    if not autocast:
        masters = [x.detach().clone() for x in trained]
        model.bfloat16()
    optimizer = torch.optim.Adam(masters, LEARNING_RATE, fused=True)
    tokens = torch.randint(40_000, (rows, length), device="cuda")
    advantage = torch.randn(rows, 1, device="cuda") / (rows * step.output)
    each = max(PASS_TOKENS // length, 1)

    def update() -> None:
        for ids, weight in zip(tokens.split(each), advantage.split(each), strict=True):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast), sdpa_kernel(ATTENTION):
                hidden = model.model(ids, use_cache=False).last_hidden_state
                before, scored = hidden[:, step.prompt - 1 : -1], ids[:, step.prompt :]
                loss = _loss(before, model.lm_head.weight, scored, weight)
            loss.backward()
            if not autocast:
                _accumulate(masters, trained)
        optimizer.step()
        optimizer.zero_grad()
        if not autocast:
            with torch.no_grad():
                torch._foreach_copy_(trained, masters)

    update()
    seconds = statistics.median(_seconds(update) for _ in range(ROUNDS - 1))
    return seconds, torch.cuda.max_memory_allocated() / 2**30


def _make_model(step: Step) -> transformers.PreTrainedModel:
    fields = copy.deepcopy(shapes.SHAPES[step.shape])
    fields["num_hidden_layers"] = step.layers or fields["num_hidden_layers"]
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**fields)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
        if step.lora_rank:
            model.requires_grad_(False).bfloat16()
            for parent in list(model.model.layers.modules()):
                for name, child in parent.named_children():
                    if isinstance(child, nn.Linear):
                        setattr(parent, name, LoraLinear(child, step.lora_rank))
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    return model.train()


@torch.compile(dynamic=False, fullgraph=True)
def _loss(hidden: Tensor, head: Tensor, tokens: Tensor, advantage: Tensor) -> Tensor:
    logits = functional.linear(hidden, head).flatten(0, 1).float() / TEMPERATURE
    new = -functional.cross_entropy(logits, tokens.flatten(), reduction="none").view_as(tokens)
    return -(torch.exp(new - new.detach()) * advantage).sum()


def _accumulate(masters: list[Tensor], copies: list[nn.Parameter]) -> None:
    for master, own in zip(masters, copies, strict=True):
        master.grad = own.grad.float() if master.grad is None else master.grad.add_(own.grad)
        own.grad = None


def _seconds(update: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    update()
    torch.cuda.synchronize()
    return time.perf_counter() - began
