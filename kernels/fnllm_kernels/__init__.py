"""Batch-invariant operations: a row's bits depend on that row alone.

Each folder holds one kernel. Its `__init__.py` has the entry points, which take a `Backend`, and
the table of implementations: `portable.py` in plain JAX, `native.py` for CPUs, and `pallas.py` in
Mosaic GPU for NVIDIA GPUs. Two implementations agree within rounding, not in bits.

`derivatives.py` gives the kernels gradients, which fix no order of summation.
"""

from fnllm_kernels.attention import (
    AttentionInputs,
    AttentionPlan,
    paged_attention,
    plan_attention,
    with_attention_gradient,
)
from fnllm_kernels.dispatch import Backend, Feature, unsupported
from fnllm_kernels.embedding import embed
from fnllm_kernels.experts import (
    ExpertChoice,
    Routing,
    mix_experts,
    route,
)
from fnllm_kernels.fixed_order import map_rows, round_to
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.matmul import (
    Activation,
    AnyActivation,
    ClampedSwiglu,
    Lora,
    SoftCap,
    gated_matmul,
    head_matmul,
    lora_shapes,
    matmul,
)
from fnllm_kernels.norm import add_rms_norm, rms_norm
from fnllm_kernels.output_gate import OutputGate, gate_output
from fnllm_kernels.paging import Ragged, TokenTree, storage_dtype
from fnllm_kernels.persistent import scan_layers
from fnllm_kernels.quantized import Encoding, Matrix, Quantized, dequantize, pack, quantize, unpack
from fnllm_kernels.recurrent import (
    Recurrence,
    RecurrentRuns,
    Rule,
    chunked_recurrence,
    plan_recurrence,
    recur,
    state_sheets,
)
from fnllm_kernels.rotary import rotate, rotate_and_store, rotate_and_store_latent, rotate_latent
from fnllm_kernels.sampler import (
    apply_temperature,
    kept_by_truncation,
    log_sum_exp,
    sample,
    token_logprobs,
)
from fnllm_kernels.sampler.spec import (
    Logits,
    SamplePositions,
    SamplingTensors,
    TokenCounts,
    TokenLogprobs,
)

__all__ = [
    "FP8",
    "Activation",
    "AnyActivation",
    "AttentionInputs",
    "AttentionPlan",
    "Backend",
    "ClampedSwiglu",
    "Encoding",
    "ExpertChoice",
    "Feature",
    "Logits",
    "Lora",
    "Matrix",
    "OutputGate",
    "Quantized",
    "Ragged",
    "Recurrence",
    "RecurrentRuns",
    "Routing",
    "Rule",
    "SamplePositions",
    "SamplingTensors",
    "SoftCap",
    "TokenCounts",
    "TokenLogprobs",
    "TokenTree",
    "add_rms_norm",
    "apply_temperature",
    "chunked_recurrence",
    "dequantize",
    "embed",
    "gate_output",
    "gated_matmul",
    "head_matmul",
    "kept_by_truncation",
    "log_sum_exp",
    "lora_shapes",
    "map_rows",
    "matmul",
    "mix_experts",
    "pack",
    "paged_attention",
    "plan_attention",
    "plan_recurrence",
    "quantize",
    "recur",
    "rms_norm",
    "rotate",
    "rotate_and_store",
    "rotate_and_store_latent",
    "rotate_latent",
    "round_to",
    "route",
    "sample",
    "scan_layers",
    "state_sheets",
    "storage_dtype",
    "token_logprobs",
    "unpack",
    "unsupported",
    "with_attention_gradient",
]
