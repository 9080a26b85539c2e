"""transformers' model of either family in float32, with its parameters seen under their GGUF names."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import DynamicCache, Glm5NextTextModel, GlmMoeDsaModel

from oracle.configs import configure
from oracle.mtp import MtpBlock
from oracle.shape import HEAD_DIM, LATENT_DIM, NORM_EPSILON, Floats, Shape, tensor_table

_SWIGLU = ("gate", "up", "down")

# A block's parameters that are one GGUF tensor each, as they stand.
_GGUF_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    **{f"{at}_hc.{x}": f"hc_{at}_{x}.weight" for at in ("attn", "ffn") for x in ("fn", "base", "scale")},
    "self_attn.o_proj.weight": "attn_output.weight",
    # KDA
    **{f"self_attn.{x}_proj.weight": f"attn_{x}.weight" for x in "qkv"},
    **{f"self_attn.forget_gate.f_{x}_proj.weight": f"ssm_f_{x}.weight" for x in "ab"},
    **{f"self_attn.g_{x}_proj.weight": f"ssm_g_{x}.weight" for x in "ab"},
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.forget_gate.A_log": "ssm_a",
    "self_attn.b_proj.weight": "ssm_beta.weight",
    "self_attn.o_norm.weight": "ssm_norm.weight",
    # MLA and its indexer
    **{f"self_attn.q_{x}_proj.weight": f"attn_q_{x}.weight" for x in "ab"},
    **{f"self_attn.{x}_a_layernorm.weight": f"attn_{x}_a_norm.weight" for x in ("q", "kv")},
    "self_attn.kv_a_proj_with_mqa.weight": "attn_kv_a_mqa.weight",
    "self_attn.indexer.wq_b.weight": "indexer.attn_q_b.weight",
    "self_attn.indexer.wk.weight": "indexer.attn_k.weight",
    **{f"self_attn.indexer.k_norm.{x}": f"indexer.k_norm.{x}" for x in ("weight", "bias")},
    "self_attn.indexer.weights_proj.weight": "indexer.proj.weight",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
    # Feed-forward
    **{f"mlp.{x}_proj.weight": f"ffn_{x}.weight" for x in _SWIGLU},
    **{f"mlp.shared_experts.{x}_proj.weight": f"ffn_{x}_shexp.weight" for x in _SWIGLU},
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    # MTP
    **{f"{x}.weight": f"nextn.{x}.weight" for x in ("enorm", "hnorm", "eh_proj", "shared_head_norm")},
}


def _views(shape: Shape, name: str, values: Tensor) -> dict[str, Tensor]:
    """The GGUF tensors that one of a block's parameters holds. They share its memory."""
    if name == "self_attn.conv1d.weight":
        return {f"ssm_conv1d_{x}.weight": part for x, part in zip("qkv", values.chunk(3), strict=True)}
    if name == "self_attn.kv_b_proj.weight":
        heads = values.view(shape.heads, -1, LATENT_DIM)
        return {"attn_k_b.weight": heads[:, :-HEAD_DIM].mT, "attn_v_b.weight": heads[:, -HEAD_DIM:]}
    if name == "mlp.experts.gate_up_proj":
        gate, up = values.chunk(2, dim=1)
        return {"ffn_gate_exps.weight": gate, "ffn_up_exps.weight": up}
    return {_GGUF_NAMES[name]: values}


class Reference(nn.Module):
    def __init__(self, shape: Shape, weights: Mapping[str, Floats]) -> None:
        super().__init__()
        self.shape = shape
        self.trunk = (Glm5NextTextModel if shape.flash else GlmMoeDsaModel)(configure(shape))
        self.head = nn.Linear(shape.hidden, shape.vocab, bias=False)
        self.mtp = MtpBlock(shape) if shape.mtp else None
        # transformers gives GLM-5.2's two latent norms its class default of 1e-6; serving engines use 1e-5.
        for name, module in self.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = NORM_EPSILON
        for name, view in self.tensors().items():
            view.copy_(torch.from_numpy(weights[name]))
        self.eval()

    def tensors(self) -> dict[str, Tensor]:
        """Views that cover every parameter, and are exactly the tensors of tensor_table()."""
        tensors = {
            "token_embd.weight": self.trunk.embed_tokens.weight.detach(),
            "output_norm.weight": self.trunk.norm.weight.detach(),
            "output.weight": self.head.weight.detach(),
        }
        for index, block in enumerate([*self.trunk.layers, *([self.mtp] if self.mtp else [])]):
            for name, values in block.state_dict().items():
                tensors |= {f"blk.{index}.{k}": v for k, v in _views(self.shape, name, values).items()}
        assert {name: tuple(view.shape) for name, view in tensors.items()} == tensor_table(self.shape)
        return tensors

    def states(self, tokens: Tensor, cache: DynamicCache | None = None) -> Tensor:
        """The trunk's normed output for tokens [batch, rows]. self.head makes it logits."""
        return self.trunk(tokens, past_key_values=cache, use_cache=cache is not None).last_hidden_state

    def draft_states(self, states: Tensor, next_tokens: Tensor, cache: DynamicCache | None = None) -> Tensor:
        assert self.mtp is not None
        return self.mtp(states, self.trunk.embed_tokens(next_tokens), cache)

    def logits(self, tokens: list[int]) -> Floats:
        with torch.no_grad():
            logits: Floats = self.head(self.states(torch.tensor([tokens])))[0].numpy()
        return logits

    def draft_logits(self, tokens: list[int]) -> Floats:
        """One row fewer than there are tokens: row i has seen token i + 1, and predicts token i + 2."""
        ids = torch.tensor([tokens])
        with torch.no_grad():
            logits: Floats = self.head(self.draft_states(self.states(ids[:, :-1]), ids[:, 1:]))[0].numpy()
        return logits

    def later_draft_logits(self, tokens: list[int], guesses: list[int]) -> Floats:
        """The rows that would follow those of draft_logits(), if the block had guessed these tokens."""
        assert self.mtp is not None
        ids, embed = torch.tensor([tokens]), self.trunk.embed_tokens
        with torch.no_grad():
            states = self.mtp.go_on(
                self.states(ids[:, :-1]), embed(ids[:, 1:]), embed(torch.tensor([guesses]))
            )
            logits: Floats = self.head(states)[0].numpy()
        return logits
