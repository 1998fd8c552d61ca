"""Images through a whole engine, against transformers."""

import dataclasses
import functools
import gc
import itertools
import threading
import time
import weakref

import pytest
import tiny
import tiny_vision
import torch
from engines import flush, generate, open_rank, outputs_of
from groups import open_group
from seeing import image_submit, watch_tower
from tiny_vision import greedy, picture

from latentserve.workers.engine import encoder
from latentserve.workers.protocol.messages import Abort, Key, Sampling, Scope, Submit
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache

WIDE, TALL, OTHER = picture(56, 40), picture(24, 48, 1), picture(56, 40, 2)
TWO = ["Compare this one, ", WIDE, " with ", TALL, " and say which is the larger."]
TILES = 10  # Of WIDE, in Idefics3.
RELATIVES = {"smolvlm", "mistral_large4"}
FAMILIES = [pytest.param(name, marks=[pytest.mark.slow] * (name in RELATIVES)) for name in tiny_vision.FAMILIES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda family="idefics3": tiny_vision.write(family, tmp_path_factory.mktemp(family)))


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_with_two_images_and_chunks_that_cut_them(folder, family, ranks):
    submit = image_submit(folder(family), TWO, sampling=Sampling(0, 4, logprobs=tiny.VOCABULARY, score_prompt=True))
    with open_group(folder(family), ranks, tensor_parallel=ranks, max_num_batched_tokens=19) as group:
        engine, steps = group[0].engine, []
        finish = engine.executor.finish_step
        engine.executor.finish_step = lambda: steps.append((logits := finish()).clone()) or logits
        [reply] = generate(engine, [submit])
    expected = tiny_vision.logits(folder(family), TWO, reply[:-1])
    torch.testing.assert_close(torch.cat(steps), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["idefics3", "glm5_next"])
def test_two_images_of_one_size_share_no_page(folder, family):
    engine = open_rank(folder(family)).engine
    for data in WIDE, OTHER:
        pieces = ["The forty bytes that come before it all:", data, " What is in this picture, and what is not?"]
        submit = image_submit(folder(family), pieces)
        [outputs] = outputs_of(engine, [submit])
        assert outputs[0].opening.cached <= submit.images[0].start
        assert tokens_of(outputs) == greedy(folder(family), pieces, 4)


def test_requests_that_share_a_list_of_tokens_keep_their_own_images(folder):
    first, second = (image_submit(folder(), ["See ", data, " now"], str(len(data))) for data in (WIDE, OTHER))
    second = dataclasses.replace(second, key=Key("second", 0, 0), prompt=first.prompt)
    replies = generate(open_rank(folder()).engine, [first, second])
    assert replies == [greedy(folder(), ["See ", data, " now"], 4) for data in (WIDE, OTHER)]
    assert replies[0] != replies[1]


def test_a_placeholder_outside_an_image_is_an_ordinary_token(folder):
    pieces = ["<image>", TALL, "<image><image>"]
    assert generate(open_rank(folder()).engine, [image_submit(folder(), pieces)]) == [greedy(folder(), pieces, 4)]


def test_an_image_is_encoded_once_for_each_salt_wherever_it_stands(folder):
    engine = open_rank(folder()).engine
    parts = watch_tower(engine)
    for pieces in ["One ", WIDE], ["One ", WIDE, " and again ", WIDE, "?"], ["Another start ", WIDE]:
        assert generate(engine, [image_submit(folder(), pieces)]) == [greedy(folder(), pieces, 4)]
    assert len(parts) == TILES
    generate(engine, [image_submit(folder(), ["One ", WIDE], scope=Scope("another tenant"))])
    assert len(parts) == 2 * TILES


@pytest.mark.parametrize("family", ["idefics3", "glm5_next"])
def test_a_next_turn_in_another_group_fetches_the_pages_and_never_opens_the_image(folder, family):
    tiers = NodeCache(HostTier(1 << 24), None)
    first, second = (open_rank(folder(family), page_store=tiers).engine for _ in range(2))
    generate(first, [image_submit(folder(family), TWO)])
    flush(first)
    second.encoder.tower.preprocess = None
    pieces = [*TWO, " And why?"]
    assert generate(second, [image_submit(folder(family), pieces)]) == [greedy(folder(family), pieces, 4)]


def test_a_prefetch_finds_the_pages_of_a_prompt_with_images(folder):
    tiers = NodeCache(HostTier(1 << 24), None)
    first, second = (open_rank(folder(), page_store=tiers).engine for _ in range(2))
    submit = image_submit(folder(), TWO)
    generate(first, [submit])
    flush(first)
    outputs = second.handle([dataclasses.replace(submit, prefetch=True)])
    while not (outputs and outputs[-1].finish):
        outputs += second.turn()
    assert outputs[-1].position == (len(submit.prompt) - 1) // 16 * 16


def test_pages_of_another_tower_are_not_reused(folder):
    engine = open_rank(folder()).engine
    submit = image_submit(folder(), TWO)
    generate(engine, [submit])
    engine.encoder.tower.fingerprint = "retrained"
    [outputs] = outputs_of(engine, [submit])
    assert outputs[0].opening.cached <= submit.images[0].start


@pytest.mark.parametrize("options", [{}, {"pipeline_parallel": 2}])
def test_a_hit_whose_snapshot_lies_inside_an_image_waits_for_its_rows(folder, options):
    pieces = ["The forty bytes that come before it all:", WIDE]
    submit = image_submit(folder("glm5_next"), pieces)
    with open_group(folder("glm5_next"), 1 + len(options), **options) as group:
        engine = group[0].engine
        generate(engine, [submit])
        engine.encoder.forget()
        [outputs] = outputs_of(engine, [submit])
    assert submit.images[0].start < outputs[0].opening.cached < submit.images[0].end
    assert tokens_of(outputs) == greedy(folder("glm5_next"), pieces, 4)


def test_rows_are_evicted_and_a_prompt_still_gets_all_of_its_own(folder, monkeypatch):
    monkeypatch.setattr(encoder, "ENCODER_CACHE_BYTES", 1)
    engine = open_rank(folder(), max_num_batched_tokens=19).engine
    prompts = [TWO, ["Only ", OTHER]]
    submits = [image_submit(folder(), pieces, str(number)) for number, pieces in enumerate(prompts)]
    assert generate(engine, submits) == [greedy(folder(), pieces, 4) for pieces in prompts]
    assert len(engine.encoder.cache.images) == 1


def test_a_requests_choices_compute_their_prompt_once(folder):
    engine, submit = open_rank(folder()).engine, image_submit(folder(), TWO)
    choices = [dataclasses.replace(submit, key=Key("request", choice, 0)) for choice in range(3)]
    cached = [outputs[0].opening.cached for outputs in outputs_of(engine, choices)]
    assert cached == [0] + [(len(submit.prompt) - 1) // 16 * 16] * 2


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("stream_first", [True, False])
def test_a_stream_waits_for_one_tile_at_most_between_two_tokens(folder, stream_first, stages):
    stream = Submit(Key("stream", 0, 0), [5, 6, 7], Sampling(0, 500))
    large = image_submit(folder(), [picture(56, 40, seed) for seed in range(3)])
    with open_group(folder(), stages, pipeline_parallel=stages) as group:
        engine, encoded = group[0].engine, []
        parts = watch_tower(engine)
        engine.handle([stream, large] if stream_first else [large, stream])
        while large.key in engine.scheduler.sequences:
            encoded += [len(parts) for output in engine.turn() if output.key == stream.key]
        engine.handle([Abort(stream.key)])
        generate(engine, [])
    assert encoded[0] < encoded[-1] == 3 * TILES
    assert max(after - before for before, after in itertools.pairwise(encoded)) == 1


def test_text_is_served_while_an_image_is_being_preprocessed(folder):
    engine, release = open_rank(folder()).engine, threading.Event()
    preprocess = engine.encoder.tower.preprocess
    engine.encoder.tower.preprocess = lambda data: release.wait(60) and preprocess(data)
    outputs = engine.handle([image_submit(folder(), TWO), image_submit(folder(), ["Only text"], "text")])
    while not (outputs and outputs[-1].finish):
        outputs += engine.turn()
    assert tokens_of(outputs) == greedy(folder(), ["Only text"], 4)
    assert engine.turn() == [] and engine.is_blocked
    release.set()
    outputs = []
    while engine.busy:
        outputs += engine.turn()
    assert tokens_of(outputs) == greedy(folder(), TWO, 4)


@pytest.mark.parametrize("fault", ["file", "spans", "tower"])
def test_an_image_that_cannot_be_encoded_fails_only_its_request(folder, fault):
    engine, good = open_rank(folder()).engine, image_submit(folder(), TWO)
    bad = dataclasses.replace(good, key=Key("bad", 0, 0))
    changes = {"file": {"data": b"no image"}, "spans": {"spans": good.images[1].spans[:-1]}, "tower": {}}[fault]
    bad = dataclasses.replace(bad, images=(good.images[0], good.images[1]._replace(**changes)))
    if fault == "tower":
        encode, calls = engine.encoder.tower.encode, itertools.count()
        engine.encoder.tower.encode = lambda part: 1 / 0 if next(calls) == 3 else encode(part)
    [[failure]] = outputs_of(engine, [bad])
    assert (failure.finish, failure.tokens) == ("failed", [])
    assert generate(engine, [good]) == [greedy(folder(), TWO, 4)]
    assert engine.load().cache_tokens_in_use == 0


def test_an_aborted_request_leaves_no_pixels_behind(folder):
    engine, submit = open_rank(folder(), max_num_batched_tokens=19).engine, image_submit(folder(), TWO)
    parts = watch_tower(engine)
    engine.handle([submit])
    while not parts:
        engine.turn()
    pixels = weakref.ref(parts.pop().inputs["pixel_values"])
    parts.clear()
    engine.handle([Abort(submit.key)])
    engine.step()
    gc.collect()
    assert pixels() is None


def test_the_watchdog_times_each_of_the_towers_layers_and_none_counts_as_prefill(folder, monkeypatch):
    engine, waits, now = open_rank(folder()).engine, [], time.monotonic

    def take_1000_seconds(*_):
        waits.append(None)
        waits[-1] = time.monotonic() - engine.turn_began  # This is what the watchdog compares with its limit.

    for layer in engine.encoder.tower.model.vision_model.encoder.layers:
        layer.register_forward_pre_hook(take_1000_seconds)
    monkeypatch.setattr(time, "monotonic", lambda: now() + 1000 * len(waits))
    generate(engine, [image_submit(folder(), [WIDE])])
    assert [wait // 1000 for wait in waits] == [1] * 2 * TILES
    assert engine.load().prefill_seconds < 1000 and engine.load().busy_seconds > 2000 * TILES


def test_a_text_only_engine_refuses_images(folder):
    engine = open_rank(folder(), language_model_only=True).engine
    [[output]] = outputs_of(engine, [image_submit(folder(), TWO)])
    assert output.finish == "invalid" and "takes no images" in output.error
