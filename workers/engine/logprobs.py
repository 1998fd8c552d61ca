"""Log-probabilities for the rows of a step that want them."""

import itertools

import torch
from torch import Tensor

from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.sequence import Chunk
from latentserve.workers.protocol.messages import Logprob
from latentserve.workers.sampling.placeholders import placeholder, resolve

LOWEST = -9999.0  # JSON has no -inf, and this is what OpenAI sends for it.


class Logprobs:
    def __init__(self, chunks: list[Chunk], logits: Tensor) -> None:
        """Reads the logits [rows, vocabulary] at once, before sampling changes them."""
        self.chunks: list[Chunk] = []
        self.targets: list[int] = []  # The token that follows each row.
        rows: list[int] = []
        first_row = 0
        sampled_row = 0
        for chunk in chunks:
            if wants_logprobs(chunk):
                self.chunks.append(chunk)
                self.targets += following_tokens(chunk, sampled_row)
                rows += range(first_row, first_row + chunk.logit_rows)
            first_row += chunk.logit_rows
            if chunk.samples:
                sampled_row += 1
        self.logprobs = logits[upload(torch.tensor(rows), logits.device)].log_softmax(-1)

    @classmethod
    def if_wanted(cls, chunks: list[Chunk], logits: Tensor) -> "Logprobs | None":
        return cls(chunks, logits) if any(map(wants_logprobs, chunks)) else None

    def start_download(self, sampled: Tensor) -> None:
        targets = resolve(self.targets, sampled)
        most = max(chunk.sequence.sampling.logprobs or 0 for chunk in self.chunks)
        best, tokens = self.logprobs.topk(min(most, self.logprobs.shape[1]))
        own = self.logprobs.gather(1, targets[:, None])
        self.values = Download(torch.cat([own, best], 1).nan_to_num_(LOWEST).clamp_(LOWEST, 0))
        rank = (self.logprobs > own).sum(1, keepdim=True) + 1
        self.tokens = Download(torch.cat([rank, tokens], 1))
        del self.logprobs

    def wait(self) -> list[tuple[Chunk, list[Logprob]]]:
        rows = zip(self.values.wait().tolist(), self.tokens.wait().tolist(), strict=True)
        found = []
        for chunk in self.chunks:
            scores = []
            for (own, *best), (rank, *tokens) in itertools.islice(rows, chunk.logit_rows):
                likeliest = list(zip(tokens, best, strict=True))
                scores.append(Logprob(own, likeliest[: chunk.sequence.sampling.logprobs], rank))
            found.append((chunk, scores))
        return found


def wants_logprobs(chunk: Chunk) -> bool:
    return chunk.sequence.sampling.logprobs is not None and chunk.logit_rows > 0


def following_tokens(chunk: Chunk, sampled_row: int) -> list[int]:
    """Return the token that follows each of the chunk's rows of logits."""
    first = chunk.end - chunk.logit_rows + 1
    if chunk.is_decode:
        return [*chunk.drafts, placeholder(sampled_row)]
    if chunk.samples:
        return [*chunk.sequence.tokens[first : chunk.end], placeholder(sampled_row)]
    return chunk.sequence.tokens[first : chunk.end + 1]
