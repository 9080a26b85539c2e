"""Cheaper equivalents of transformers' layers, for training on one CPU core.

They hold only for whole sequences that are shorter than the indexer's top-k, with no cache. The trained
model is judged, and its expected replies are made, without them.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.glm5_next import modeling_glm5_next as flash

from oracle.shape import HEAD_DIM, KDA_DIM, KDA_TAPS, LATENT_DIM, NORM_EPSILON

# A token decays a channel by at most exp(-5), so within a chunk exp(+-decay) stays inside float32.
CHUNK = 16


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """KDA's recurrence on [sequences, chunks, CHUNK, channels], with matrix products inside each chunk."""
    total = log_decay.cumsum(2)
    middle = total[:, :, CHUNK // 2, None].detach()
    forward = (total - middle).exp()
    q, k_out, k_in = q * forward, k * forward * beta, k / forward
    inverse = torch.linalg.solve_triangular(
        (k_out @ k_in.mT).tril(-1), torch.eye(CHUNK), upper=False, unitriangular=True
    )
    from_start = middle.exp()
    per_chunk = (
        q * from_start,
        (q @ k_in.mT).tril(),
        inverse @ (v * beta),
        inverse @ (k_out * from_start),
        (k_in * forward[:, :, -1:]).mT,
        total[:, :, -1, :, None].exp(),
    )
    state = torch.zeros(len(q), KDA_DIM, KDA_DIM)
    outputs = []
    for query, within, values, keys, writes, decay in zip(*(x.unbind(1) for x in per_chunk), strict=True):
        updates = torch.baddbmm(values, keys, state, alpha=-1)
        outputs.append(torch.baddbmm(within @ updates, query, state))
        state = torch.baddbmm(state * decay, writes, updates)
    return torch.cat(outputs, 1)


def _kda(self: nn.Module, hidden_states: Tensor, **_: Any) -> Tensor:
    x = hidden_states
    batch, rows, _width = x.shape
    assert self.num_heads == 1 and rows % CHUNK == 0
    mixed = F.linear(x, torch.cat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight]))
    mixed = F.pad(mixed, (0, 0, KDA_TAPS - 1, 0))[:, None].permute(0, 3, 1, 2)  # channels last is fastest
    mixed = F.conv2d(mixed, self.conv1d.weight[:, None], groups=3 * KDA_DIM)[:, :, 0].mT
    q, k, v = F.silu(mixed).chunk(3, -1)
    inputs = (
        flash.l2norm(q) * KDA_DIM**-0.5,
        flash.l2norm(k),
        v,
        self.forget_gate(x),
        self.b_proj(x).sigmoid(),
    )
    output = _delta_rule(*(each.reshape(batch, rows // CHUNK, CHUNK, -1) for each in inputs))
    return self.o_proj(self.o_norm(output, self.g_b_proj(self.g_a_proj(x))))


def _mla(self: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None, None]:
    """The hidden size is below the latent and head sizes, so multiply the weights together first."""
    x = hidden_states
    assert self.num_heads == 1 and x.shape[1] <= self.config.index_topk
    down = self.kv_a_proj_with_mqa.weight
    mean_square = (x @ (down.T @ down) * x).sum(-1, keepdim=True) / LATENT_DIM
    normed = (x * (mean_square + NORM_EPSILON).rsqrt())[:, None]
    to_key, to_value = (self.kv_b_proj.weight @ (self.kv_a_layernorm.weight[:, None] * down)).split(HEAD_DIM)
    query = self.q_a_layernorm(self.q_a_proj(x)) @ (self.q_b_proj.weight.T @ to_key)
    mixed = F.scaled_dot_product_attention(query[:, None], normed, normed, is_causal=True, scale=self.scaling)
    return F.linear(mixed[:, 0], self.o_proj.weight @ to_value), None, None


def _experts(self: nn.Module, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    order = picks.flatten().argsort()
    rows = order // picks.shape[1]
    self.load = picks.flatten().bincount(minlength=self.num_experts)
    groups = zip(
        x.index_select(0, rows).split(self.load.tolist()), self.gate_up_proj, self.down_proj, strict=True
    )
    outputs = torch.cat([F.linear(self._apply_gate(F.linear(part, up)), down) for part, up, down in groups])
    return torch.zeros_like(x).index_add(0, rows, outputs * weights.flatten()[order, None])


def _hyper_connection(self: nn.Module, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With tokens as the last axis, Sinkhorn's many small sums run on whole vectors."""
    batch, rows, count, _ = streams.shape
    flat = streams.view(batch * rows, -1)
    mean_square = torch.linalg.vector_norm(flat, dim=-1).square() / flat.shape[1]
    gates = (self.fn @ flat.T) * (mean_square + NORM_EPSILON).rsqrt()
    sizes = [count, count, count * count]
    scales = self.scale.repeat_interleave(torch.tensor(sizes))
    pre, post, comb = (gates * scales[:, None] + self.base[:, None]).split(sizes)
    comb = comb.view(count, count, -1).softmax(1) + self.hc_eps
    for axis in [0] + [1, 0] * (self.hc_sinkhorn_iters - 1):
        comb = comb / (comb.sum(axis, keepdim=True) + self.hc_eps)
    pre = (pre.sigmoid() + self.hc_eps).T.reshape(batch, rows, 1, count).contiguous()
    post = (2 * post.sigmoid()).T.reshape(batch, rows, count).contiguous()
    return (
        post,
        comb.permute(2, 0, 1).reshape(batch, rows, count, count).contiguous(),
        (pre @ streams)[:, :, 0],
    )


def install(model: nn.Module) -> None:
    """Afterwards each experts module also has `load`, its last batch's picks per expert."""
    forwards: dict[type, Callable[..., Any]] = {
        flash.Glm5NextTextLinearAttention: _kda,
        flash.Glm5NextTextAttention: _mla,
        flash.Glm5NextTextExperts: _experts,
        flash.Glm5NextTextHyperConnection: _hyper_connection,
    }
    for module in model.modules():
        if type(module) in forwards:
            module.forward = MethodType(forwards[type(module)], module)
