"""From logits to tokens, on the device. A draw is a function of (seed, choice, position) and the logits."""

import hashlib
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import upload
from latentserve.workers.messages import Sampling

GREEDY_BELOW = 1e-4  # Dividing by less could overflow, and would pick the same token.


class Draw(NamedTuple):
    sampling: Sampling
    choice: int
    position: int  # Among the generated tokens.


def sample(kernels: Kernels, logits: Tensor, draws: list[Draw]) -> Tensor:
    """logits: [draws, vocabulary] in float32. Returns [draws]."""
    greedy = [draw.sampling.temperature < GREEDY_BELOW for draw in draws]
    if all(greedy):
        return logits.argmax(-1)
    values = [(max(draw.sampling.temperature, GREEDY_BELOW), draw.sampling.top_p) for draw in draws]
    temperature, top_p = upload(torch.tensor(values), logits.device).T[..., None]
    scaled = logits / temperature
    if any(draw.sampling.top_p < 1 and not skip for draw, skip in zip(draws, greedy, strict=True)):
        scaled = nucleus(scaled, top_p)
    drawn = kernels.draw(scaled, upload(torch.tensor([noise_key(draw) for draw in draws]), logits.device))
    return torch.where(upload(torch.tensor(greedy), logits.device), logits.argmax(-1), drawn) if any(greedy) else drawn


def nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    """Keep the likeliest tokens that together reach `top_p`, and at least one."""
    ascending = logits.sort(-1).values
    dropped = (ascending.softmax(-1).cumsum(-1) <= 1 - top_p).sum(-1, keepdim=True).clamp_(max=logits.shape[1] - 1)
    return logits.masked_fill(logits < ascending.gather(1, dropped), -math.inf)


def noise_key(draw: Draw) -> tuple[int, int]:
    name = f"{draw.sampling.seed} {draw.choice} {draw.position}"
    return struct.unpack("<II", hashlib.blake2b(name.encode(), digest_size=8).digest())
