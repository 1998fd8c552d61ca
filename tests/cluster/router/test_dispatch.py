"""Which group the router chooses."""

import dataclasses

import pytest

from latentserve.cluster.router.affinity import Prefixes
from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.replicas import Replica, choose
from latentserve.workers.protocol.messages import Image, Key, Load, Opening, Output, Prefix, Sampling, Scope, Submit
from latentserve.workers.protocol.tasks import Mailbox

PROMPT = list(range(20_000))


def send(dispatcher, prompt, name="a", **fields):
    """Returns the group that gets the request, or None if it is queued."""
    key = Key(f"{name} {next(dispatcher.numbers)}", 0, 0)
    dispatcher.handle(Mailbox(), [Submit(key, prompt, Sampling(0, 100), **fields)])
    return dispatcher.requests[key].replica


def answer(dispatcher, replica, cached=0, finish="stop", **counts):
    """Gives the group's newest request a token, and adds to the group's counters."""
    output = Output(next(reversed(replica.requests)), 0, [7], finish, opening=Opening(0, cached, [], ""))
    totals = {name: getattr(replica.report, name) + count for name, count in counts.items()}
    dispatcher.deliver(replica, [output], dataclasses.replace(replica.report, **totals))


def two_groups(slots=64):
    dispatcher = Dispatcher(100)
    for _ in range(2):
        dispatcher.add(Replica(100_000, slots, Prefixes(1_000_000)))
    return dispatcher, *dispatcher.replicas


def test_a_request_follows_its_prefix_until_that_group_is_overloaded_and_an_edited_one_always():
    dispatcher, first, second = two_groups()
    assert choose([second], Prefix(Scope(), PROMPT)) is choose([second], Prefix(Scope("handle", 9), [])) is second
    second.requests = dict.fromkeys(range(3))
    assert send(dispatcher, [*PROMPT, 1, 2]) is second
    assert send(dispatcher, PROMPT, scope=Scope("other salt")) is first
    second.requests = dict.fromkeys(range(30))
    assert send(dispatcher, PROMPT) is first
    assert send(dispatcher, PROMPT, scope=Scope("handle", 9)) is second


def test_a_request_follows_its_prefix_only_as_far_as_its_images_are_the_same():
    dispatcher, first, second = two_groups()
    seen, other = ((Image(digest, ((3, 40),), b""),) for digest in (b"seen", b"other"))
    choose([second], Prefix(Scope(), PROMPT, seen))
    second.requests = dict.fromkeys(range(3))
    assert send(dispatcher, PROMPT, images=other) is first
    assert send(dispatcher, PROMPT, images=seen) is second


@pytest.mark.parametrize(
    ("stay", "fetch", "hit", "choice"),
    [
        (5, 0.2, True, "fetch"),
        (0.1, 2, True, "wait"),
        (5, 60, True, "wait"),
        (5, 0, False, "wait"),
        (100, 60, True, "recompute"),
    ],
    ids=["a quick tier", "a short wait", "a slow tier", "a dead tier", "a slow tier and a long wait"],
)
def test_it_waits_fetches_or_recomputes_whichever_was_measured_to_be_quickest(stay, fetch, hit, choice):
    """The prompt takes 20 s to compute and `fetch` to fetch, and its group has no room for `stay`."""
    dispatcher, first, second = two_groups(slots=1)
    earlier = PROMPT[::-1]
    assert send(dispatcher, earlier) is first
    answer(dispatcher, first, finish=None, prefill_tokens=20_000, prefill_seconds=20, running=1)
    first.prefixes = Prefixes(1_000_000)
    assert send(dispatcher, earlier) is second
    answer(dispatcher, second, hit * 20_000, fetched_tokens=hit * 20_000, fetch_seconds=fetch)
    for _ in range(200):
        answer(dispatcher, first, busy_seconds=stay)
        assert send(dispatcher, [1]) is first
    answer(dispatcher, first, busy_seconds=stay)
    assert send(dispatcher, PROMPT) is first
    answer(dispatcher, first, finish=None)

    group = send(dispatcher, [*PROMPT, 1])
    assert choice == ("wait" if group is first else "recompute" if group.commands.items[-1].recompute else "fetch")


def test_a_tier_that_was_slow_is_tried_now_and_then_and_is_used_again_once_it_is_quick():
    dispatcher, group = Dispatcher(100), Replica(100_000, 64)
    dispatcher.add(group)
    dispatcher.deliver(group, [], Load(prefill_tokens=20_000, prefill_seconds=20, fetched_tokens=600, fetch_seconds=30))
    skips = []
    for _ in range(24):
        skips.append(send(dispatcher, PROMPT).commands.items[-1].recompute)
        answer(dispatcher, group, fetched_tokens=0 if skips[-1] else 40_000)
    assert skips == [True] * 7 + [False] * 17


def test_fetches_of_one_page_as_at_the_end_of_each_hand_over_do_not_make_the_tiers_seem_slow():
    dispatcher, group = Dispatcher(100), Replica(100_000, 64)
    dispatcher.add(group)
    for number in range(100):
        assert not send(dispatcher, [number]).commands.items[-1].recompute
        answer(dispatcher, group, prefill_tokens=2000, prefill_seconds=0.2, fetched_tokens=16, fetch_seconds=0.2)


def test_a_short_prompt_avoids_a_group_that_has_a_long_one_to_prefill_until_most_of_that_is_done():
    dispatcher, first, second = two_groups()
    assert send(dispatcher, PROMPT) is first
    assert [send(dispatcher, [number]) for number in range(3)] == [second] * 3
    dispatcher.deliver(first, [], Load(prefill_tokens=19_900, prefill_seconds=2))
    assert send(dispatcher, [4]) is first


def test_a_conversation_keeps_its_place_within_its_tenant_and_priority_and_passes_nothing_that_has_waited_30_s():
    dispatcher, group = Dispatcher(100), Replica(100_000, 1)
    dispatcher.add(group)
    system, turn = PROMPT[:300], PROMPT[:340]
    send(dispatcher, [*turn, -1, -2], "first turn", arrived=0)
    for name, arrived, fields in [
        ("old", 60, {}),
        ("one-off", 80, {}),
        ("other tenant", 81, {"tenant": "b"}),
        ("urgent", 82, {"priority": -1}),
    ]:
        send(dispatcher, [*system, *[arrived] * 60], name, arrived=arrived, **fields)
    send(dispatcher, [*turn, *range(500)], "next turn", arrived=100)
    send(dispatcher, [*turn, *range(1, 500)], "second heir", arrived=101)
    while group.requests:
        answer(dispatcher, group)
    started = [(submit.key.request.rpartition(" ")[0], submit.returns) for submit in group.commands.items]
    names = ["first turn", "urgent", "old", "other tenant", "next turn", "one-off", "second heir"]
    assert started == [(name, name == "next turn") for name in names]


def test_an_edit_is_missing_only_when_no_group_has_it():
    dispatcher, inbox = Dispatcher(100), Mailbox()
    for _ in range(3):
        dispatcher.add(Replica(100, 64))
    dispatcher.handle(inbox, [Submit(Key("a", 0, 0), [1, 2], Sampling(0, 1), scope=Scope("handle", 2))])
    for replica in dispatcher.replicas:
        [key] = replica.requests
        assert (key.request, inbox.items) == ("a", [])
        dispatcher.deliver(replica, [Output(key, 0, [], "missing", "Gone.")], Load())
    assert ([item.finish for item in inbox.items], dispatcher.requests) == (["missing"], {})


def test_a_request_that_moves_names_the_weights_that_it_began_on():
    dispatcher, first, second = Dispatcher(100), Replica(100, 64), Replica(100, 64)
    dispatcher.add(first)
    dispatcher.handle(Mailbox(), [Submit(Key("a", 0, 0), [1, 2], Sampling(0, 9))])
    dispatcher.deliver(first, [Output(*first.requests, 0, [7], opening=Opening(0, 0, [], "fingerprint"))], Load())
    dispatcher.remove(first, crashed=True)
    dispatcher.add(second)
    [moved] = second.commands.items
    assert (moved.generated, moved.weights) == ([7], "fingerprint")


def test_a_new_router_sends_a_request_back_to_the_group_that_has_its_pages():
    old, new, inbox = Dispatcher(100), Dispatcher(100), Mailbox()
    submit = Submit(Key("a", 0, 0), [1, 2], Sampling(0, 9))
    old.add(held := Replica(100, 64, name="second"))
    old.handle(inbox, [submit])
    old.deliver(held, [Output(*held.requests, at, [7]) for at in range(2)], Load())
    assert [output.group for output in inbox.items] == ["second", ""]
    for name in ("first", "second", "third"):
        new.add(Replica(100, 64, name=name))
    new.handle(inbox, [dataclasses.replace(submit, generated=[7, 7], group="second")])
    assert [replica.load for replica in new.replicas] == [0, 1, 0]
