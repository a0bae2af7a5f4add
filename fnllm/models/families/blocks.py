"""Reads the fields of a Hugging Face config that describe experts, or latent attention."""

from typing import Any

from fnllm.errors import InputError
from fnllm.fields import boolean, integer, number
from fnllm.models import rope
from fnllm.models.families.decoder import Config, activation, size
from fnllm.models.spec import Experts, GatedMlp, LatentAttention
from fnllm_kernels import Routing

MOST_EXPERTS, MOST_CHOSEN, MOST_GROUPS = 4096, 64, 32  # Routing is unrolled over the last two.


def experts(
    config: Config,
    naming: Any,
    count_field: str = "num_experts",
    width_field: str = "moe_intermediate_size",
    shared: GatedMlp | None = None,
    **routing: Any,
) -> Experts:
    count = integer(1, MOST_EXPERTS)(count_field, getattr(config, count_field))
    eligible = count // routing.get("groups", 1) * routing.get("kept_groups", 1)
    chosen = integer(1, min(eligible, MOST_CHOSEN))(
        "num_experts_per_tok", config.num_experts_per_tok
    )
    own = Routing(count, chosen, **routing)
    return Experts(own, size(config, width_field), count, naming, shared, activation(config))


def grouped_experts(config: Config, naming: str) -> Experts:
    """As DeepSeek-V3 has them: sigmoid scores with a bias, the best groups, and shared experts."""
    field = "n_routed_experts" if naming == "deepseek" else "num_experts"
    count, groups = size(config, field), integer(1, MOST_GROUPS)("n_group", config.n_group)
    if count % groups or count < 2 * groups:
        raise InputError(f"n_group ({groups}) must divide the {count} experts into pairs or more")
    shared = integer(0)("n_shared_experts", config.n_shared_experts)
    shared *= size(config, "moe_intermediate_size")
    return experts(
        config,
        naming,
        field,
        shared=GatedMlp(shared, activation=activation(config)) if shared else None,
        sigmoid=True,
        normalized=boolean("norm_topk_prob", config.norm_topk_prob),
        gain=number(1e-6, 1e6)("routed_scaling_factor", config.routed_scaling_factor),
        groups=groups,
        kept_groups=integer(1, groups)("topk_group", config.topk_group),
    )


def latent(config: Config, rotates: bool) -> LatentAttention:
    fields = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"
    heads, rank, key_dim, rotary_dim = (size(config, name) for name in fields)
    parameters = config.rope_parameters if rotates else {}
    return LatentAttention(
        heads,
        rank,
        key_dim,
        rotary_dim,
        value_dim=size(config, "v_head_dim"),
        query_rank=None if config.q_lora_rank is None else size(config, "q_lora_rank"),
        rope=rope.from_parameters(parameters, rotary_dim) if rotates else None,
        scale=(key_dim + rotary_dim) ** -0.5 * rope.score_gain(parameters),
        bias=bool(config.attention_bias),
        interleaved=rotates and bool(config.rope_interleave),
    )
