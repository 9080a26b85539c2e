"""The multi-token-prediction block, which transformers leaves out.

Row i joins the trunk's final, normed state at position i with the embedding of token i + 1, and predicts
token i + 2. Between the join and the last norm lies an ordinary MLA and MoE layer with a plain residual,
in Flash too; its attention and its experts are transformers' own.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.models.glm5_next import modeling_glm5_next as flash
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as dsa

from oracle.configs import configure
from oracle.shape import NORM_EPSILON, Shape


class MtpBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.config = config = configure(replace(shape, layers="F", dense_layers=0))
        self.enorm = nn.RMSNorm(shape.hidden, NORM_EPSILON)
        self.hnorm = nn.RMSNorm(shape.hidden, NORM_EPSILON)
        self.eh_proj = nn.Linear(2 * shape.hidden, shape.hidden, bias=False)
        self.input_layernorm = nn.RMSNorm(shape.hidden, NORM_EPSILON)
        self.self_attn = (flash.Glm5NextTextAttention if shape.flash else dsa.GlmMoeDsaAttention)(config, 0)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, NORM_EPSILON)
        self.mlp = (flash.Glm5NextTextMoE if shape.flash else dsa.GlmMoeDsaMoE)(config)
        self.shared_head_norm = nn.RMSNorm(shape.hidden, NORM_EPSILON)
        self.rotary = None if shape.flash else dsa.GlmMoeDsaRotaryEmbedding(config)

    def forward(self, states: Tensor, next_embeddings: Tensor, cache: DynamicCache | None = None) -> Tensor:
        """Inputs and result are [batch, rows, hidden]. The trunk's output matrix makes the result logits."""
        x = self.eh_proj(torch.cat([self.enorm(next_embeddings), self.hnorm(states)], dim=-1))
        x = x + self._attend(self.input_layernorm(x), cache)
        x = x + self.mlp(self.post_attention_layernorm(x))
        return self.shared_head_norm(x)

    def go_on(self, states: Tensor, next_embeddings: Tensor, more_embeddings: Tensor) -> Tensor:
        """Later drafts, one for each row of `more_embeddings`.

        Each joins the block's own latest result with its embedding, at the next position, and attends to
        the tokens that the last of the given rows selected.
        """
        given = states.shape[1]

        def share_selection(_module: nn.Module, _inputs: object, selection: Tensor) -> Tensor:
            return selection[:, torch.arange(selection.shape[1]).clamp(max=given - 1)]

        with self.self_attn.indexer.register_forward_hook(share_selection):
            result: Tensor = self(states, next_embeddings)
            for embedding in more_embeddings.split(1, dim=1):
                states = torch.cat([states, result[:, -1:]], dim=1)
                next_embeddings = torch.cat([next_embeddings, embedding], dim=1)
                result = self(states, next_embeddings)
        return result[:, given:]

    def _attend(self, x: Tensor, cache: DynamicCache | None) -> Tensor:
        batch, rows, _ = x.shape
        if self.rotary is None:
            return self.self_attn(x, torch.ones(batch, rows, dtype=torch.bool), cache)[0]
        start = 0 if cache is None else cache.get_seq_length()
        causal = torch.full((batch, 1, rows, start + rows), torch.finfo(x.dtype).min).triu(start + 1)
        angles = self.rotary(x, torch.arange(start, start + rows)[None])
        return self.self_attn(x, angles, causal, cache)[0]
