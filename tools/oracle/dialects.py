"""How each publisher spells a model: metadata keys and tensor names, in both directions."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from gguf import GGUFValue
from gguf import GGUFValueType as Type

from oracle import shape as real
from oracle.shape import Floats, Shape

Metadata = dict[str, GGUFValue]


class Dialect(Enum):
    B = "Flash, as unsloth publishes it"
    D = "Flash, as antirez publishes it"
    DSA = "GLM-5.2 and GLM-5.3, with the indexer schedule listed"


_SIZE_KEYS = {
    "dense_layers": "leading_dense_block_count",
    "hidden": "embedding_length",
    "heads": "attention.head_count",
    "query_rank": "attention.q_lora_rank",
    "index_heads": "attention.indexer.head_count",
    "top_tokens": "attention.indexer.top_k",
    "dense_width": "feed_forward_length",
    "expert_width": "expert_feed_forward_length",
    "experts": "expert_count",
    "experts_used": "expert_used_count",
    "vocab": "vocab_size",
    "context": "context_length",
}

_D_NAMES = {
    **{f"attn_{x}.weight": f"kda_{x}.weight" for x in "qkv"},
    **{f"ssm_conv1d_{x}.weight": f"kda_{x}_conv.weight" for x in "qkv"},
    **{f"ssm_{x}.weight": f"kda_{x}.weight" for x in ("f_a", "f_b", "g_a", "g_b", "beta")},
    "ssm_dt.bias": "kda_dt_bias.weight",
    "ssm_a": "kda_a_log.weight",
    "ssm_norm.weight": "kda_o_norm.weight",
    "indexer_compressor_gate.weight": "indexer.pool_gate.weight",
    "indexer_compressor_ape.weight": "indexer.pool_ape.weight",
}


def typed(value: Any) -> GGUFValue:
    """Gives a Python value the type that converters give it."""
    if isinstance(value, GGUFValue):
        return value
    if isinstance(value, list):
        return GGUFValue(value, Type.ARRAY, Type.get_type(value[0]))
    return GGUFValue(value, Type.UINT32 if type(value) is int else Type.get_type(value))


def metadata(s: Shape, dialect: Dialect) -> Metadata:
    keys: dict[str, Any] = {key: getattr(s, field) for field, key in _SIZE_KEYS.items()} | {
        "block_count": len(s.blocks),
        "nextn_predict_layers": int(s.mtp),
        "expert_shared_count": 1,
        "expert_weights_scale": real.EXPERT_SCALE,
        "expert_weights_norm": True,
        "attention.layer_norm_rms_epsilon": real.NORM_EPSILON,
        "attention.kv_lora_rank": real.LATENT_DIM,
        "attention.indexer.key_length": real.INDEX_DIM,
    }
    is_mla = [int(kind != "K") for kind in s.blocks]
    if s.flash:
        keys |= {
            "hyper_connection.count": real.HC_STREAMS,
            "hyper_connection.sinkhorn_iterations": real.HC_ITERATIONS,
            "hyper_connection.epsilon": real.HC_EPSILON,
        }
    if dialect is Dialect.D:
        keys |= {
            "context_length": GGUFValue(s.context, Type.UINT64),
            "trunk_block_count": len(s.layers),
            "layer_types": GGUFValue(is_mla, Type.ARRAY, Type.UINT32),
            "attention.key_length": real.HEAD_DIM,
            "attention.value_length": real.HEAD_DIM,
            "attention.rope_dimension_count": 0,
            "attention.indexer.pool_size": real.INDEX_POOL,
            "linear_attention.head_count": s.heads,
            "linear_attention.head_dimension": real.KDA_DIM,
            "linear_attention.conv_kernel": real.KDA_TAPS,
            "linear_attention.gate_lower_bound": real.KDA_LOWER_BOUND,
            "swiglu_limit": real.SWIGLU_LIMIT,
        }
    else:
        keys |= {
            "expert_group_count": 1,
            "expert_group_used_count": 1,
            "expert_gating_func": 2,
            "rope.dimension_count": s.rope_dims,
            "attention.key_length": real.LATENT_DIM + s.rope_dims,
            "attention.value_length": real.LATENT_DIM,
            "attention.key_length_mla": real.HEAD_DIM,
            "attention.value_length_mla": real.HEAD_DIM,
        }
    if dialect is Dialect.B:
        keys |= {
            "attention.head_count_kv": is_mla,
            "attention.layer_norm_epsilon": 1e-6,
            "attention.indexer.kpool": real.INDEX_POOL,
            "attention.indexer.index_share_mtp": True,
            "ssm.conv_kernel": real.KDA_TAPS,
            "kda.head_dim": real.KDA_DIM,
            "kda.gate_lower_bound": real.KDA_LOWER_BOUND,
            "expert_shared_feed_forward_length": s.expert_width,
            "swiglu_clamp_exp": [real.SWIGLU_LIMIT] * len(s.blocks),
            "swiglu_clamp_shexp": [real.SWIGLU_LIMIT] * len(s.blocks),
        }
    if dialect is Dialect.DSA:
        keys |= {
            "attention.head_count_kv": 1,
            "attention.indexer.types": [kind == "F" for kind in s.layers],
            "rope.freq_base": real.ROPE_BASE,
        }
    architecture = "glm5-next" if s.flash else "glm-dsa"
    general = {"general.architecture": architecture, "general.type": "model"}
    prefixed = {f"{architecture}.{key}": value for key, value in keys.items()}
    return {key: typed(value) for key, value in (general | prefixed).items()}


def identify(fields: Mapping[str, Any]) -> tuple[Shape, Dialect]:
    """Reads a file's sizes. Flash's dialects A and C have B's tensors, and count as B."""
    architecture = fields["general.architecture"]
    keys = {key.removeprefix(f"{architecture}."): value for key, value in fields.items()}
    mtp = keys.get("nextn_predict_layers", 0)
    trunk = range(keys["block_count"] - mtp)
    if architecture == "glm-dsa":
        dialect = Dialect.DSA
        has_indexer = keys.get("attention.indexer.types", [i < 3 or i % 4 == 2 for i in trunk])
        layers = "".join("SF"[has_indexer[i]] for i in trunk)
    else:
        dialect = Dialect.D if "layer_types" in keys else Dialect.B
        is_mla = keys["layer_types" if dialect is Dialect.D else "attention.head_count_kv"]
        layers = "".join("KF"[is_mla[i]] for i in trunk)
    sizes = {field: keys[key] for field, key in _SIZE_KEYS.items()}
    return Shape(flash=dialect is not Dialect.DSA, layers=layers, mtp=bool(mtp), **sizes), dialect


def stored_name(s: Shape, dialect: Dialect, name: str) -> str:
    if dialect is not Dialect.D or not name.startswith("blk."):
        return name
    _, index, leaf = name.split(".", 2)
    if leaf == "attn_output.weight" and s.blocks[int(index)] == "K":
        return f"blk.{index}.kda_output.weight"
    return f"blk.{index}.{_D_NAMES.get(leaf, leaf)}"


def to_stored(dialect: Dialect, name: str, values: Floats) -> Floats:
    """KDA's decay rate is A_log in memory and in dialect D, and -exp(A_log) in the others."""
    return -np.exp(values) if name.endswith(".ssm_a") and dialect is not Dialect.D else values


def from_stored(dialect: Dialect, name: str, values: Floats) -> Floats:
    return np.log(-values) if name.endswith(".ssm_a") and dialect is not Dialect.D else values
