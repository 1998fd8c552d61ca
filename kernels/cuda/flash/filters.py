"""FlashInfer's top-k and top-p, which search for a threshold instead of sorting the vocabulary."""

import torch
from flashinfer.sampling import top_k_mask_logits, top_p_renorm_probs
from torch import Tensor

from latentserve.kernels.cuda.backend import TOP_K, TOP_P, TritonKernels
from latentserve.kernels.cuda.selection import Candidate

LEAST_VOCABULARY = 2048  # Under this size a sort is fast, and FlashInfer's top-p uses another search.


def offer(kernels: TritonKernels) -> None:
    for kind, kernel in [(TOP_K, top_k), (TOP_P, top_p)]:
        kernels.selection.candidates[kind].append(Candidate("flashinfer", kernel, takes))


def takes(vocabulary: int) -> bool:
    return vocabulary >= LEAST_VOCABULARY


def top_k(logits: Tensor, count: Tensor) -> Tensor:
    """Counts are clamped, because the largest that a request may give overflows int32 once it is a float."""
    counts = count.flatten().clamp(max=logits.shape[1])
    return top_k_mask_logits(logits.contiguous(), counts) > -torch.inf


def top_p(logits: Tensor, mass: Tensor) -> Tensor:
    """By default FlashInfer sums floats in any order, so a seed would not always give the same token."""
    return top_p_renorm_probs(logits.softmax(-1), mass.flatten().contiguous(), is_deterministic=True) > 0
