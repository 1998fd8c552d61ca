"""Log-probabilities for the rows of a step that want them."""

import itertools

import torch
from torch import Tensor

from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.sequence import Chunk
from latentserve.workers.engine.speculation.verify import pending_tokens
from latentserve.workers.protocol.messages import Logprob
from latentserve.workers.sampling.placeholders import resolve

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
                sampled_row += chunk.draws
        self.rows = [chunk.logit_rows for chunk in self.chunks]  # A chunk shrinks once its drafts are verified.
        self.logprobs = logits[upload(torch.tensor(rows), logits.device)].log_softmax(-1)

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
        for chunk, count in zip(self.chunks, self.rows, strict=True):
            scores = []
            for (own, *best), (rank, *tokens) in itertools.islice(rows, count):
                likeliest = list(zip(tokens, best, strict=True))
                scores.append(Logprob(own, likeliest[: chunk.sequence.sampling.logprobs], rank))
            found.append((chunk, scores[: chunk.logit_rows]))
        return found


def wants_logprobs(chunk: Chunk) -> bool:
    return chunk.sequence.sampling.logprobs is not None and chunk.logit_rows > 0


def following_tokens(chunk: Chunk, sampled_row: int) -> list[int]:
    """Return the token that follows each of the chunk's rows of logits."""
    first = chunk.end - chunk.logit_rows + 1
    if chunk.samples:
        return chunk.sequence.tokens[first : chunk.end] + pending_tokens(chunk, sampled_row)
    return chunk.sequence.tokens[first : chunk.end + 1]
