"""A Shape as a transformers configuration."""

from typing import Any

from transformers import Glm5NextTextConfig, GlmMoeDsaConfig, PreTrainedConfig

from oracle import shape as real
from oracle.shape import Shape


def configure(s: Shape) -> PreTrainedConfig:
    common: dict[str, Any] = {
        "vocab_size": s.vocab,
        "hidden_size": s.hidden,
        "max_position_embeddings": s.context,
        "rms_norm_eps": real.NORM_EPSILON,
        "pad_token_id": None,
        "num_hidden_layers": len(s.layers),
        "layer_types": ["linear_attention" if x == "K" else "deepseek_sparse_attention" for x in s.layers],
        "indexer_types": ["shared" if x == "S" else "full" for x in s.layers],
        "mlp_layer_types": ["dense" if i < s.dense_layers else "sparse" for i in range(len(s.layers))],
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.heads,
        "q_lora_rank": s.query_rank,
        "kv_lora_rank": real.LATENT_DIM,
        "qk_rope_head_dim": s.rope_dims,
        "qk_nope_head_dim": real.HEAD_DIM - s.rope_dims,
        "v_head_dim": real.HEAD_DIM,
        "index_n_heads": s.index_heads,
        "index_head_dim": real.INDEX_DIM,
        "index_topk": s.top_tokens,
        "intermediate_size": s.dense_width,
        "moe_intermediate_size": s.expert_width,
        "n_routed_experts": s.experts,
        "num_experts_per_tok": s.experts_used,
        "routed_scaling_factor": real.EXPERT_SCALE,
        "attn_implementation": "eager",
        "experts_implementation": "eager",
    }
    if not s.flash:
        rope = {"rope_type": "default", "rope_theta": real.ROPE_BASE}
        return GlmMoeDsaConfig(rope_parameters=rope, **common)
    return Glm5NextTextConfig(
        linear_num_heads=s.heads,
        linear_head_dim=real.KDA_DIM,
        linear_conv_kernel_dim=real.KDA_TAPS,
        linear_lower_bound=real.KDA_LOWER_BOUND,
        index_kpool=real.INDEX_POOL,
        hc_mult=real.HC_STREAMS,
        hc_sinkhorn_iters=real.HC_ITERATIONS,
        hc_eps=real.HC_EPSILON,
        swiglu_limit=real.SWIGLU_LIMIT,
        **common,
    )
