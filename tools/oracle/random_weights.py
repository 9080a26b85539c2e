"""Random weights under which every part of a model shows in its logits."""

from collections.abc import Mapping
from fnmatch import fnmatch
from typing import TypeVar

import numpy as np
from gguf import GGMLQuantizationType as Quant

from oracle import blocks, dialects
from oracle.blocks import Encoded
from oracle.dialects import Dialect
from oracle.shape import Shape, tensor_table

T = TypeVar("T")

# Mean and standard deviation of the tensors that are not projections.
_MOMENTS = {
    "token_embd.*": (0.0, 1.0),
    "*norm.weight": (1.0, 0.25),
    "*k_norm.bias": (0.0, 0.3),
    "*exp_probs_b.*": (0.0, 0.15),
    "*.hc_*_base.*": (0.0, 1.5),
    "*.hc_*_scale.*": (1.0, 0.3),
    "*.ssm_a": (0.0, 0.4),
    "*.ssm_dt.*": (-3.0, 2.0),  # memories from one token to hundreds
    "*.ssm_conv1d_*": (0.0, 0.5),
    "*_ape.*": (0.0, 1.5),
}
# By how much a projection scales its input. Flash's feed-forward is driven into its clamp.
_DSA_GAINS = {"*.attn_output.*": 0.45, "*.ffn_down*": 0.5}
_FLASH_GAINS = {
    "*.attn_q_b.*": 1.3,
    "*.attn_output.*": 1.2,
    "*.ffn_gate_inp.*": 1.0,
    "*.ffn_[gu]*": 6.0,
    "*.ffn_down*": 0.015,
    "*.hc_*": 0.7,
}


def first_match(patterns: Mapping[str, T], name: str) -> T | None:
    return next((value for pattern, value in patterns.items() if fnmatch(name, pattern)), None)


def is_always_f32(name: str, dims: tuple[int, ...]) -> bool:
    """What published files never quantise: vectors, convolutions and routers."""
    return len(dims) == 1 or "conv1d" in name or "ffn_gate_inp" in name


def make(
    rng: np.random.Generator, shape: Shape, dialect: Dialect, types: Mapping[str, str]
) -> dict[str, Encoded]:
    """`types` maps name patterns to ggml types, and the first match counts."""
    tensors = {}
    for name, dims in tensor_table(shape).items():
        gain = first_match(_FLASH_GAINS if shape.flash else _DSA_GAINS, name) or 1.0
        inputs = dims[-2] if "attn_k_b" in name else dims[-1]  # the one matrix that is stored transposed
        mean, deviation = first_match(_MOMENTS, name) or (0.0, gain / inputs**0.5)
        quant = Quant.F32 if is_always_f32(name, dims) else Quant[first_match(types, name) or "F32"]
        if quant in blocks.ENCODABLE:
            values = rng.normal(mean, deviation, dims).astype(np.float32)
            tensors[name] = blocks.encode(dialects.to_stored(dialect, name, values), quant)
        else:
            tensors[name] = blocks.random_blocks(rng, dims, deviation, quant)
    return tensors
