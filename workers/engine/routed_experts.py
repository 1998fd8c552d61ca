"""Reports the experts that each token was routed to. The cache does not keep them, so those tokens are computed."""

import itertools

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.transfer import Download, upload
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.protocol.messages import Output, RoutedExperts, Submit

MAX_BYTES = 64 << 20  # A prompt's experts travel in one message.


class StepExperts:
    """The routed experts of a step's chunks, on their way to the host."""

    def __init__(self, chunks: list[Chunk], picks: Tensor) -> None:
        """picks: [tokens, layers, experts for each token], which the next step overwrites."""
        self.chunks: list[tuple[Chunk, int]] = []  # Each has its first row in the download.
        rows: list[int] = []
        for chunk, end in zip(chunks, itertools.accumulate(chunk.length for chunk in chunks), strict=True):
            if chunk.sequence.next_routed is not None:
                self.chunks.append((chunk, len(rows)))
                rows += range(end - chunk.length, end)
        self.download = Download(picks[upload(torch.tensor(rows), picks.device)])

    def commit(self) -> None:
        """Give each sequence the rows that it lacks. Call it once the chunks are cut back to their accepted drafts."""
        rows = self.download.wait().numpy()
        for chunk, first in self.chunks:
            sequence = chunk.sequence
            assert sequence.next_routed is not None
            known = min(chunk.length, sequence.next_routed - chunk.start)  # A preempted sequence computes some again.
            sequence.routed.append(rows[first + known : first + chunk.length].copy())
            sequence.next_routed += chunk.length - known


def with_experts(output: Output, sequence: Sequence) -> Output:
    """Add the experts of all the positions before the output's last token, which no step has computed yet."""
    assert sequence.next_routed is not None
    rows = np.concatenate(sequence.routed)
    sequence.routed = []
    start = sequence.next_routed - len(rows)
    rows = rows[: max(0, len(sequence.tokens) - 1 - start)]
    dtype = f"uint{8 * rows.itemsize}"
    tokens, layers, chosen = rows.shape
    return output._replace(experts=RoutedExperts(start, (tokens, layers, chosen), dtype, rows.tobytes()))


def why_not_reported(submit: Submit, picks: Tensor | None) -> str | None:
    """Return the reason to refuse a request for routed experts, if there is one."""
    if submit.sampling.experts_from is None:
        return None
    if picks is None:
        return "Routed experts need --enable-return-routed-experts."
    most = MAX_BYTES // picks[0].nbytes
    if len(submit.prompt) - submit.sampling.experts_from > most:
        return f"Routed experts are returned for up to {most:,} tokens of a prompt; raise routed_experts_prompt_start."
    return None
