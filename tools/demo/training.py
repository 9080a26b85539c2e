"""Trains the trunk and the MTP block together, with a loss on the assistant's tokens only."""

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from demo import chat, shortcuts
from demo.dialogues import Generator
from demo.json_answers import JsonGenerator
from oracle import vocabulary
from oracle.random_weights import first_match
from oracle.reference import Reference
from oracle.shape import Floats, Shape, tensor_table

BATCH_TOKENS = 768  # each step takes one batch with tools and one without
MATRIX_RATE = 0.012
EMBEDDING_RATE = 0.03
OTHER_RATE = 0.004
DRAFT_WEIGHT = 0.3
BALANCE_RATE = 0.003
REPORT_STEPS = 50
JSON_RATE_SHARE = 0.5
COUNTING_SHARE = 0.03  # it is rare among the dialogues, and would be forgotten

# Mean and standard deviation at the start, for the tensors that are not plain projections.
_START = {
    "token_embd.*": (0.0, 0.5),
    "output_norm.*": (0.3, 0.0),
    "*.shared_head_norm.*": (0.3, 0.0),
    "*norm.weight": (1.0, 0.0),
    "*.ssm_dt.*": (-4.0, 2.0),
    "*.ssm_conv1d_*": (0.0, 0.4),
    "*.hc_*_scale.*": (0.2, 0.0),
    "*.hc_*_base.*": (0.0, 0.5),
    "*.attn_output.*": (0.0, 0.01),
    "*.ffn_down*": (0.0, 0.01),
    "*.bias": (0.0, 0.0),
    "*.ssm_a": (0.0, 0.0),
}


def train_tokenizer() -> Tokenizer:
    """Makes one token of each word in the dialogues. Digits stay single, which makes numbers easy to copy."""
    generator = Generator(seed=0, nonsense=False)
    breaks = re.compile("|".join(map(re.escape, vocabulary.ADDED_TOKENS)) + r"|(?<=\d)(?=\d)")
    texts = (chat.transcript(generator.conversation(with_tools=i % 4 == 0)) for i in range(8000))
    return vocabulary.train((part for text in texts for part in breaks.split(text)), merges=1 << 14)


def _initial_weights(shape: Shape) -> dict[str, Floats]:
    rng = np.random.default_rng(0)
    weights = {}
    for name, dims in tensor_table(shape).items():
        mean, deviation = first_match(_START, name) or (0.0, dims[-1] ** -0.5)
        weights[name] = rng.normal(mean, deviation, dims).astype(np.float32)
    return weights


def taught_tokens(ids: list[int], tokenizer: Tokenizer) -> list[bool]:
    """Which tokens the model has to produce. An empty <think></think> comes from the prompt."""
    opening, closing = map(tokenizer.token_to_id, ("<think>", "</think>"))
    stops = set(map(tokenizer.token_to_id, vocabulary.STOP_TOKENS.values()))
    taught, replying = [], False
    for previous, token in zip([-1, *ids], ids, strict=False):
        taught.append(replying and (previous, token) != (opening, closing))
        replying = (replying or token == opening) and token not in stops
    return taught


Batches = Iterator[tuple[Tensor, Tensor]]


def _batches(sample: Callable[[], tuple[list[int], list[bool]]]) -> Batches:
    """Tokens, and which are taught, for conversations of about one length."""
    waiting: dict[int, list[tuple[list[int], list[bool]]]] = {}
    while True:
        ids, taught = sample()
        rows = -(-(len(ids) - 1) // shortcuts.CHUNK) * shortcuts.CHUNK
        padding = rows + 1 - len(ids)
        waiting.setdefault(rows, []).append((ids + [0] * padding, taught + [False] * padding))
        if (len(waiting[rows]) + 0.5) * rows >= BATCH_TOKENS:
            all_ids, all_taught = zip(*waiting.pop(rows), strict=True)
            yield torch.tensor(all_ids), torch.tensor(all_taught)


def _dialogue_batches(tokenizer: Tokenizer, with_tools: bool, seed: int) -> Batches:
    generator = Generator(2 * seed + with_tools + 1)

    def sample() -> tuple[list[int], list[bool]]:
        ids = tokenizer.encode(chat.transcript(generator.conversation(with_tools))).ids
        return ids, taught_tokens(ids, tokenizer)

    return _batches(sample)


def _json_batches(tokenizer: Tokenizer, seed: int) -> Batches:
    generator = JsonGenerator(seed)

    def sample() -> tuple[list[int], list[bool]]:
        if generator.rng.random() < COUNTING_SHARE:
            ids = tokenizer.encode(chat.transcript(generator.counting())).ids
            return ids, taught_tokens(ids, tokenizer)
        text, taught = generator.sample()
        encoding = tokenizer.encode(text)
        return encoding.ids, [taught[end - 1] for _, end in encoding.offsets]

    return _batches(sample)


class Muon(torch.optim.Optimizer):
    """Momentum, made nearly orthogonal for each matrix. PyTorch's own needs bfloat16, slow on many CPUs."""

    def step(self) -> None:
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                x = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)
                tall = x.shape[-2] > x.shape[-1]
                x = x.mT if tall else x
                x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
                for _ in range(4):  # Newton-Schulz
                    gram = x @ x.mT
                    x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
                update = x.mT * (x.shape[-1] / x.shape[-2]) ** 0.5 if tall else x
                weight.data.mul_(1 - group["lr"] * group["decay"]).sub_(update, alpha=group["lr"])


def _optimizers(model: Reference) -> list[torch.optim.Optimizer]:
    embedding = model.head.weight
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in model.named_parameters():
        # kv_b_proj is 512 x 512, and making it orthogonal would take as long as all the others together.
        is_matrix = weight.dim() > 1 and min(weight.shape[-2:]) >= 32 and "kv_b_proj" not in name
        if weight is not embedding:
            (matrices if is_matrix else others).append(weight)
    groups = [{"params": [embedding], "lr": EMBEDDING_RATE}, {"params": others, "lr": OTHER_RATE}]
    return [
        Muon(matrices, {"lr": MATRIX_RATE, "decay": 0.05}),
        torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    ]


def _backward(model: Reference, tokens: Tensor, taught: Tensor, with_draft: bool) -> float:
    states = model.states(tokens[:, :-1])
    loss = total = F.cross_entropy(model.head(states[taught[:, 1:]]), tokens[:, 1:][taught[:, 1:]])
    if with_draft:
        drafts = model.draft_states(states.detach(), tokens[:, 1:])[:, :-1][taught[:, 2:]]
        # A second draft starts from the first one's state, which should therefore resemble the trunk's.
        drift = F.mse_loss(drafts, states[:, 1:][taught[:, 2:]].detach())
        total = loss + DRAFT_WEIGHT * (
            F.cross_entropy(model.head(drafts), tokens[:, 2:][taught[:, 2:]]) + drift
        )
    total.backward()
    for module in model.modules():
        if hasattr(module, "shared_experts") and hasattr(module.experts, "load"):
            load = module.experts.load.float()
            module.gate.e_score_correction_bias += BALANCE_RATE * (load.mean() - load).sign()
            del module.experts.load
    return float(loss.detach())


def _with_shortcuts(shape: Shape, weights: dict[str, Floats]) -> Reference:
    model = Reference(shape, weights)
    model.head.weight = model.trunk.embed_tokens.weight  # one matrix for both makes copying a word easy
    probe = list(range(3 * shortcuts.CHUNK))
    expected = model.logits(probe)
    shortcuts.install(model)
    np.testing.assert_allclose(model.logits(probe), expected, atol=1e-3)
    return model


def train(
    shape: Shape, tokenizer: Tokenizer, steps: int, checkpoint: Path, trained: dict[str, Floats] | None
) -> dict[str, Floats]:
    """Continues from the checkpoint if there is one. `trained` weights also learn JSON, and more slowly."""
    torch.set_flush_denormal(True)
    model = _with_shortcuts(shape, trained or _initial_weights(shape))
    optimizers = _optimizers(model)
    share = JSON_RATE_SHARE if trained else 1
    rates = [share * group["lr"] for each in optimizers for group in each.param_groups]
    first = 0
    if checkpoint.exists():
        first, saved = torch.load(checkpoint)
        for part, state in zip([model, *optimizers], saved, strict=True):
            part.load_state_dict(state)
    groups = [group for each in optimizers for group in each.param_groups]
    sources = [_dialogue_batches(tokenizer, with_tools, seed=first) for with_tools in (False, True)]
    sources += [_json_batches(tokenizer, seed=first)] if trained else []
    losses = np.zeros(len(sources))
    for step in range(first + 1, steps + 1):
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * min(step / 30, 1, (steps + 1 - step) / (0.7 * steps))
        drafting = int(step % 3 == 0)  # to save time, the MTP block sees only one batch
        for i, source in enumerate(sources):
            losses[i] += _backward(model, *next(source), with_draft=i == drafting)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if step % REPORT_STEPS == 0 or step == steps:
            means = ", ".join(f"{loss / REPORT_STEPS:.4f}" for loss in losses)
            print(f"step {step}: losses {means}; {time.process_time():.0f} s of CPU", flush=True)
            losses[:] = 0
            partial = checkpoint.with_suffix(".partial")
            torch.save((step, [part.state_dict() for part in (model, *optimizers)]), partial)
            partial.replace(checkpoint)
    return {name: view.numpy() for name, view in model.tensors().items()}
