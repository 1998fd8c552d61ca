"""Which kernel serves a call, and what is tried and compiled before it does."""

import torch

from latentserve.kernels.cuda.selection import BY_TOKENS, Candidate, Kind, Selection


def open_selection(**options):
    """Its operand is a width. The candidate takes even ones, and notes the tokens and width of each call."""
    calls = []

    def samples(tokens, width):
        yield lambda kernel: lambda: kernel(torch.ones(tokens, width))

    selection = Selection([Kind("products", "plain", torch.clone, samples, BY_TOKENS)])
    fast = Candidate("fast", lambda x: calls.append(tuple(x.shape)), lambda width: width % 2 == 0, **options)
    selection.candidates["products"].append(fast)
    for width in (2, 3, 4):
        selection.kernel("products", "", width, 1, width)
    return selection, fast.kernel, calls


def test_a_path_is_tried_on_the_shapes_that_it_takes_and_serves_only_those_at_its_own_size():
    selection, fast, calls = open_selection()
    _, middle = selection.operations(100)
    for case in middle.paths[0].cases():
        case.fast()
    assert calls == [(100, 2), (100, 4)]
    middle.paths[0].adopt()
    serves = [selection.kernel("products", "", 2, tokens, 2) is fast for tokens in (16, 17, 512, 513)]
    assert serves == [False, True, True, False]
    assert selection.kernel("products", "", 3, 17, 3) is torch.clone


def test_a_path_is_prepared_at_each_number_of_tokens_that_it_would_compile_for():
    selection, _, calls = open_selection(compiles_anew=lambda tokens: tokens % 400 == 0)
    selection.operations(1300)[-1].paths[0].prepare()
    assert calls == [(tokens, width) for tokens in (513, 800, 1200) for width in (2, 4)]


def test_each_shape_of_matrix_gets_its_own_kernel():
    selection, fast, calls = open_selection()
    for width in (6, 8):
        selection.kernel("products", "FP8", (128, width, None, True), 1, width)
    _, narrow, wide = selection.operations(16)
    assert wide.name == "products (FP8, 128x8), up to 16 tokens"
    for case in narrow.paths[0].cases():
        case.fast()
    narrow.paths[0].adopt()
    kernels = [selection.kernel("products", "FP8", (128, width, None, True), 1, width) for width in (6, 8)]
    assert calls == [(1, 6)] and kernels == [fast, torch.clone]
