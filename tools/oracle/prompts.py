"""Picks prompts on which no routing or selection decision is close.

A near-tie falls either way under rounding, and the logits jump with it. Without them, a correct engine
stays within rounding error of the reference at every position.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from oracle.reference import Reference

CANDIDATES = 96
MASKED = -1e30


class Margins(TorchFunctionMode):
    """Watches every top-k. `least` is each row's narrowest win, in standard deviations of the scores."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.least = torch.full((rows,), torch.inf)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            scores, k = args[0], kwargs["k"] if "k" in kwargs else args[1]
            ranks_groups = scores.dim() == 3 and k == 2  # the router's, but there is one group of experts
            if scores.shape[-1] > k and not ranks_groups:
                self._note(scores.reshape(len(self.least), -1), k)
        return func(*args, **kwargs)

    def _note(self, scores: Tensor, k: int) -> None:
        ranked = scores.sort(descending=True).values
        visible = ranked.where(ranked > MASKED, torch.nan)
        deviation = (visible - visible.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        margin = (ranked[:, k - 1] - ranked[:, k]) / deviation.clamp(min=1e-30)
        self.least = self.least.minimum(margin.where(ranked[:, k] > MASKED, torch.inf))


def least_margin(model: Reference, tokens: list[int]) -> float:
    with Margins(len(tokens)) as trunk:
        model.logits(tokens)
    with Margins(len(tokens) - 1) as draft:
        if model.mtp:
            model.draft_logits(tokens)
    return float(min(trunk.least.min(), draft.least.min()))


def pick(model: Reference, rng: np.random.Generator, length: int, choices: int) -> list[int]:
    """At each position, tries random tokens below `choices` and keeps the one with the widest margin."""
    trunk_cache = DynamicCache(config=model.trunk.config)
    draft_cache = DynamicCache(config=model.mtp.config) if model.mtp else None
    tokens: list[int] = []
    last_states = None
    for _ in range(length):
        fresh = np.setdiff1d(np.arange(choices), tokens[-16:])
        candidates = torch.from_numpy(rng.choice(fresh, (CANDIDATES, 1), replace=False))
        caches = [trunk_cache]
        with torch.no_grad(), Margins(CANDIDATES) as margins:
            states = model.states(candidates, trunk_cache)
            if draft_cache is not None and last_states is not None:
                model.draft_states(last_states, candidates, draft_cache)
                caches.append(draft_cache)
        best = int(margins.least.argmax())
        tokens.append(int(candidates[best]))
        copies = torch.full((CANDIDATES,), best)
        last_states = states[copies]
        for cache in caches:
            cache.reorder_cache(copies)
    return tokens
