"""Each filter takes logits [rows, vocabulary] and a value for each row [rows, 1], and says which tokens stay."""

from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels


def top_k(kernels: Kernels, logits: Tensor, count: Tensor) -> Tensor:
    return kernels.top_k(logits, count)


def top_p(kernels: Kernels, logits: Tensor, mass: Tensor) -> Tensor:
    return kernels.top_p(logits, mass)


def min_p(kernels: Kernels, logits: Tensor, share: Tensor) -> Tensor:
    return logits >= logits.amax(-1, keepdim=True) + share.log()


def typical_p(kernels: Kernels, logits: Tensor, mass: Tensor) -> Tensor:
    chances = logits.softmax(-1)
    typicality = -(logits.log_softmax(-1) + entropy(chances)).abs()
    return typicality >= kernels.threshold(typicality, chances, mass)


def epsilon_cutoff(kernels: Kernels, logits: Tensor, least: Tensor) -> Tensor:
    chances = logits.softmax(-1)
    return chances >= least.minimum(chances.amax(-1, keepdim=True))


def eta_cutoff(kernels: Kernels, logits: Tensor, eta: Tensor) -> Tensor:
    return epsilon_cutoff(kernels, logits, eta.minimum(eta.sqrt() * (-entropy(logits.softmax(-1))).exp()))


def entropy(chances: Tensor) -> Tensor:
    return torch.special.entr(chances).sum(-1, keepdim=True)


# In transformers' order. Each is named after its field of `Sampling`, and comes with the value that turns it off.
FILTERS: dict[Callable[[Kernels, Tensor, Tensor], Tensor], float] = {
    top_k: 0, top_p: 1, min_p: 0, typical_p: 1, epsilon_cutoff: 0, eta_cutoff: 0,
}  # fmt: skip
