"""Recognizes a conversation's next turn by its prompt, so that a pause for a tool call does not cost it its place."""

from bisect import bisect_right
from collections import OrderedDict

from latentserve.cluster.router.affinity import STRIDE, Marks
from latentserve.workers.protocol.messages import Submit

HEAD_START = 30.0  # Seconds. A turn never goes ahead of a request that has waited longer, so none starves.
OPENING_TOKENS = 8  # A prompt ends by opening the reply, which the next turn may spell in another way.
MAX_MARKS = 1 << 15
MAX_SIBLINGS = 8  # The prompts that are remembered among those that part only after their last mark.


class Conversations:
    def __init__(self) -> None:
        # The place in the queue of each prompt that awaits a next turn: by its last mark, then its end and its hash.
        self.paused: OrderedDict[int, dict[tuple[int, int], float]] = OrderedDict()

    def place(self, submit: Submit, marks: Marks) -> float | None:
        """Notes the prompt. If it continues an earlier one, returns the time of arrival that it is to be queued by."""
        earlier = self._resume(submit.prompt, marks)
        place = None if earlier is None else max(earlier, submit.arrived - HEAD_START)
        self._pause(submit.prompt, marks, submit.arrived if place is None else place)
        return place

    def _resume(self, prompt: list[int], marks: Marks) -> float | None:
        """Takes the earlier prompt's place, which passes to only one successor."""
        for mark, start in zip(reversed(marks.hashes), reversed(marks.positions), strict=True):
            if siblings := self.paused.get(mark):
                for end, tail in siblings:
                    if end + OPENING_TOKENS < len(prompt) and tail == hash(tuple(prompt[start:end])):
                        return siblings.pop((end, tail))
                return None
        return None

    def _pause(self, prompt: list[int], marks: Marks, place: float) -> None:
        end = len(prompt) - OPENING_TOKENS
        if end < STRIDE:  # So short a start is probably the template's, which every prompt has.
            return
        last = bisect_right(marks.positions, end) - 1
        siblings = self.paused.pop(marks.hashes[last], {})
        siblings[end, hash(tuple(prompt[marks.positions[last] : end]))] = place
        self.paused[marks.hashes[last]] = siblings
        if len(siblings) > MAX_SIBLINGS:
            del siblings[next(iter(siblings))]
        if len(self.paused) > MAX_MARKS:
            self.paused.popitem(last=False)
