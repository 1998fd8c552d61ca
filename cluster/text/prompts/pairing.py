"""Finding the result of each tool call, in a history whose IDs or order may be wrong."""

import collections
import itertools
from dataclasses import dataclass, field

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.prompts.chat import said


@dataclass(slots=True)
class Turn:
    """A message and, if it has calls, their results, keyed by the call's index and in order of arrival."""

    message: Json
    results: dict[int, Json] = field(default_factory=dict)

    @property
    def calls(self) -> list[Json]:
        calls: list[Json] = self.message.get("tool_calls", [])
        return calls


class WaitingCalls:
    """The calls that have no result yet, by what a result may know of its call: the ID, the tool, both or neither."""

    def __init__(self) -> None:
        # The last of each list is the next to be answered: the first such call of the latest message.
        self.stacks: dict[tuple[str | None, str | None], list[tuple[Turn, int]]] = collections.defaultdict(list)
        self.known_ids: set[str] = set()

    def add(self, turn: Turn) -> None:
        """Adds an assistant turn's calls. A turn without calls closes the earlier ones, so a late result stays put."""
        if not turn.calls:
            self.stacks.clear()
        for place, call in reversed(list(enumerate(turn.calls))):
            self.known_ids.add(call["id"])
            for key in itertools.product([call["id"], None], [call["function"]["name"], None]):
                self.stacks[key].append((turn, place))

    def answer(self, result: Json, call_id: str | None, only: Turn | None = None) -> bool:
        """Gives the result to a call with that ID (any ID for None), preferring a call to the tool that it names."""
        for name in (result.get("name"), None):
            stack = self.stacks[call_id, name]
            while stack:
                turn, place = stack[-1]
                if only and turn is not only:
                    break
                stack.pop()
                if place not in turn.results:
                    turn.results[place] = result
                    return True
        return False


def paired(messages: list[Json]) -> list[Turn]:
    """Groups each call's result with the call's message. A result that answers no call is a turn of its own."""
    turns: list[Turn] = []
    waiting = WaitingCalls()
    latest_reply = Turn({})
    for role, group in itertools.groupby(with_replies_joined(messages), lambda message: message["role"]):
        if role == "tool":
            turns += map(Turn, match_results(list(group), waiting, latest_reply))
            continue
        for turn in map(Turn, group):
            turns.append(turn)
            if role == "assistant":
                latest_reply = turn
                waiting.add(turn)
    return turns


def match_results(results: list[Json], waiting: WaitingCalls, reply: Turn) -> list[Json]:
    """Matches results to calls by ID, or else in the order of the reply's calls. Returns the unmatched results."""
    left = [each for each in results if not ("tool_call_id" in each and waiting.answer(each, each["tool_call_id"]))]
    # A client may have given all the results IDs of another form than their calls have.
    are_unknown = waiting.known_ids.isdisjoint(each.get("tool_call_id") for each in left)
    all_renamed = are_unknown and not reply.results and len(left) == len(reply.calls)

    def answer_in_order(result: Json) -> bool:
        ignores_ids = all_renamed or "tool_call_id" not in result
        return waiting.answer(result, None if ignores_ids else "", only=reply)

    return list(itertools.filterfalse(answer_in_order, left))


def with_replies_joined(messages: list[Json]) -> list[Json]:
    """Merges a reply that the client split: some send each call, or the text after the calls, as its own message."""
    result: list[Json] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        first = next((place for place, message in enumerate(run) if "tool_calls" in message), len(run))
        if role == "assistant" and len(run) - first > 1 and run[-1] is not messages[-1]:
            run[first:] = [joined(run[first:])]
        result += run
    return result


def joined(replies: list[Json]) -> Json:
    def texts(name: str) -> str:
        return "\n\n".join(filter(None, (reply.get(name) for reply in replies)))

    calls = [call for reply in replies for call in reply.get("tool_calls", [])]
    reply = said("assistant", texts("content"), tool_calls=calls)
    reasoning = texts("reasoning_content")
    return reply | {"reasoning_content": reasoning} if reasoning else reply
