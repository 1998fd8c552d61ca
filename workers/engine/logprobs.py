"""Log-probabilities for the rows of a step that want them."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.sequence import Chunk
from latentserve.workers.engine.speculation.verify import pending_tokens
from latentserve.workers.protocol.messages import Logprob
from latentserve.workers.sampling.placeholders import resolve
from latentserve.workers.sampling.sampler import Sampler

LOWEST = -9999.0  # JSON has no -inf, and this is what OpenAI sends for it.


class Logprobs:
    def __init__(self, chunks: list[Chunk], logits: Tensor) -> None:
        """Reads the logits [rows, vocabulary] at once, before sampling changes them."""
        self.chunks: list[Chunk] = []
        self.targets: list[int] = []  # The token that follows each row.
        self.processed: dict[int, int] = {}  # The rows whose logprobs follow sampling, each with its draw's number.
        rows: list[int] = []
        first_row = 0
        sampled_row = 0
        for chunk in chunks:
            if wants_logprobs(chunk):
                self.chunks.append(chunk)
                self.targets += following_tokens(chunk, sampled_row)
                rows += range(first_row, first_row + chunk.logit_rows)
                if chunk.samples and chunk.sequence.sampling.processed_logprobs:
                    self.processed |= {len(rows) - chunk.draws + n: sampled_row + n for n in range(chunk.draws)}
            first_row += chunk.logit_rows
            if chunk.samples:
                sampled_row += chunk.draws
        self.rows = [chunk.logit_rows for chunk in self.chunks]  # A chunk shrinks once its drafts are verified.
        self.logprobs = logits[upload(torch.tensor(rows), logits.device)].log_softmax(-1)

    def read_draws(self, logits: Tensor, sampler: Sampler) -> None:
        """Take the processed logprobs from the logits [draws, vocabulary], which the logit processors have changed."""
        if self.processed:
            rows, draws = upload(torch.tensor(list(self.processed.items())), logits.device).T
            self.logprobs.index_copy_(0, rows, sampler.apply_filters(logits)[draws].log_softmax(-1))

    def start_download(self, sampled: Tensor) -> None:
        targets = resolve(self.targets, sampled)
        most = max(chunk.sequence.sampling.logprobs or 0 for chunk in self.chunks)
        best, tokens = self.logprobs.topk(min(most, self.logprobs.shape[1]))
        if any(chunk.sequence.sampling.logprob_tokens for chunk in self.chunks):
            tokens = self._with_named_tokens(tokens)
            best = self.logprobs.gather(1, tokens)
        own = self.logprobs.gather(1, targets[:, None])
        self.values = Download(torch.cat([own, best], 1).nan_to_num_(LOWEST).clamp_(LOWEST, 0))
        rank = (self.logprobs > own).sum(1, keepdim=True) + 1
        self.tokens = Download(torch.cat([rank, tokens], 1))
        del self.logprobs

    def wait(self) -> list[tuple[Chunk, list[Logprob]]]:
        rows = zip(self.values.wait().tolist(), self.tokens.wait().tolist(), strict=True)
        found = []
        for chunk, count in zip(self.chunks, self.rows, strict=True):
            sampling = chunk.sequence.sampling
            in_prompt = prompt_rows(chunk, count)
            scores = []
            for row, ((own, *best), (rank, *tokens)) in enumerate(itertools.islice(rows, count)):
                kept = sampling.logprobs if row < in_prompt else len(sampling.logprob_tokens) or sampling.logprobs
                scores.append(Logprob(own, list(zip(tokens, best, strict=True))[:kept], rank))
            found.append((chunk, scores[: chunk.logit_rows]))
        return found

    def _with_named_tokens(self, likeliest: Tensor) -> Tensor:
        """Put a request's `logprob_tokens` in place of the likeliest tokens [rows, count], in its generated rows."""
        width = max(likeliest.shape[1], *(len(chunk.sequence.sampling.logprob_tokens) for chunk in self.chunks))
        named = np.full((len(likeliest), width), -1, np.int64)
        for chunk, count, end in zip(self.chunks, self.rows, itertools.accumulate(self.rows), strict=True):
            tokens = chunk.sequence.sampling.logprob_tokens
            named[end - count + prompt_rows(chunk, count) : end, : len(tokens)] = tokens
        given = upload(torch.from_numpy(named), likeliest.device)
        return given.where(given >= 0, F.pad(likeliest, (0, width - likeliest.shape[1])))


def prompt_rows(chunk: Chunk, rows: int) -> int:
    """Return how many of the chunk's rows of logits score a token of the prompt."""
    return 0 if chunk.is_decode else rows - chunk.samples


def wants_logprobs(chunk: Chunk) -> bool:
    return chunk.sequence.sampling.logprobs is not None and chunk.logit_rows > 0


def following_tokens(chunk: Chunk, sampled_row: int) -> list[int]:
    """Return the token that follows each of the chunk's rows of logits."""
    first = chunk.end - chunk.logit_rows + 1
    if chunk.samples:
        return chunk.sequence.tokens[first : chunk.end] + pending_tokens(chunk, sampled_row)
    return chunk.sequence.tokens[first : chunk.end + 1]
