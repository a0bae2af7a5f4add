"""Batch-invariant operations: a row's bits depend on that row alone.

Each folder holds one operation: `portable.py` in plain JAX, `pallas.py` in Mosaic GPU for Hopper,
and an entry point that takes a `Backend`. The two versions agree within rounding, not in bits.
Mosaic is slow to import, so a Pallas version is imported when it is first called.

Gradients go through `Backend.PLAIN` and the `whole_` operations, which fix no order.
"""

from fnllm_kernels.attention import AttentionPlan, paged_attention, plan_attention, whole_attention
from fnllm_kernels.backend import Backend
from fnllm_kernels.experts import Choice, Routing, mix_experts, route
from fnllm_kernels.fp8 import FP8, Quantized, quantize
from fnllm_kernels.gate import Gate, gate_output
from fnllm_kernels.matmul import Activation, Lora, gated_matmul, head_matmul, lora_shapes, matmul
from fnllm_kernels.norm import add_rms_norm
from fnllm_kernels.paging import Ragged, storage_dtype
from fnllm_kernels.recurrent import (
    Recurrence,
    Rule,
    Turns,
    plan_recurrence,
    recur,
    state_sheets,
    whole_recurrence,
)
from fnllm_kernels.rotary import rotate, rotate_and_store, rotate_and_store_latent, rotate_latent
from fnllm_kernels.rows import map_rows, round_to
from fnllm_kernels.softmax import log_sum_exp, rate, sample, temper
from fnllm_kernels.softmax.spec import Logits, Rating, Samples, SamplingTensors, Seen

__all__ = [
    "FP8",
    "Activation",
    "AttentionPlan",
    "Backend",
    "Choice",
    "Gate",
    "Logits",
    "Lora",
    "Quantized",
    "Ragged",
    "Rating",
    "Recurrence",
    "Routing",
    "Rule",
    "Samples",
    "SamplingTensors",
    "Seen",
    "Turns",
    "add_rms_norm",
    "gate_output",
    "gated_matmul",
    "head_matmul",
    "log_sum_exp",
    "lora_shapes",
    "map_rows",
    "matmul",
    "mix_experts",
    "paged_attention",
    "plan_attention",
    "plan_recurrence",
    "quantize",
    "rate",
    "recur",
    "rotate",
    "rotate_and_store",
    "rotate_and_store_latent",
    "rotate_latent",
    "round_to",
    "route",
    "sample",
    "state_sheets",
    "storage_dtype",
    "temper",
    "whole_attention",
    "whole_recurrence",
]
