"""Fast paths that are good, wrong, slow, broken or fatal, before one rank or three."""

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from latentserve.kernels import fast_paths
from latentserve.kernels.fast_paths import Case, FastPath, Operation, relative_error
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.executor.autotuning import autotuner
from latentserve.workers.executor.autotuning.results import TrialResults
from latentserve.workers.protocol.startup import StartupError

CPU = torch.device("cpu")
RIGHT = torch.arange(1.0, 13).view(3, 4)


class Kernel:
    """The plain one takes a second, by a clock that only these move."""

    def __init__(self, name, seconds=0.5, result=lambda: RIGHT * 1.001):
        self.name, self.seconds, self.result = name, seconds, result
        self.runs = 0
        self.adopted = False
        self.prepare = mock.Mock()

    def __call__(self):
        self.runs += 1
        return self.result()

    def path(self):
        def cases():
            yield Case(self, Kernel("plain", 1, lambda: RIGHT))

        return FastPath(self.name, "3 by 4", cases, lambda: setattr(self, "adopted", True), prepare=self.prepare)


def fail(message):
    raise RuntimeError(message)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a group, each of whose ranks has a list of kernels. Returns what they agree on."""
    monkeypatch.setattr(fast_paths, "host_seconds", lambda kernel: kernel.seconds)

    def start(*ranks, machine="H100"):
        def choose(rank, kernels):
            own = autotuner.Autotuner(Rendezvous(store, rank, len(ranks)), CPU, TrialResults(tmp_path, machine))
            own.choose([Operation("products", "plain", [kernel.path() for kernel in kernels])] if kernels else [])
            return own.choices

        store = dist.HashStore()
        if len(ranks) == 1:
            return choose(0, *ranks)[0]
        with ThreadPoolExecutor(len(ranks)) as pool:
            first, *others = pool.map(choose, range(len(ranks)), ranks)
        assert all(each == first for each in others)
        return first[0]

    return start


BAD = {
    "it takes 1.50 of plain's time": lambda: Kernel("bad", seconds=1.5),
    "its results differ by 100.0%": lambda: Kernel("bad", 0.1, lambda: RIGHT * torch.tensor([[1], [1], [0]])),
    "its results differ by inf": lambda: Kernel("bad", 0.1, lambda: RIGHT / 0),
    "it failed (nvcc fatal: no such file)": lambda: Kernel("bad", 0.1, lambda: fail("nvcc fatal:\n no such file")),
}


def test_the_quickest_good_path_serves_and_the_choice_says_why(start):
    kernels = [Kernel("good"), Kernel("best", 0.25), BAD["its results differ by 100.0%"]()]
    choice = start(kernels)
    assert (choice.kernel, [kernel.adopted for kernel in kernels]) == ("best", [False, True, False])
    assert "best: it takes 0.25 of plain's time, and differs by 0.1%; bad: its results differ" in choice.why


@pytest.mark.parametrize("reason", BAD)
def test_a_path_that_is_bad_on_one_rank_is_set_aside_on_all_with_one_line(start, reason, caplog):
    ranks = [Kernel("bad")], [BAD[reason]()], []
    with caplog.at_level(logging.WARNING):
        choice = start(*ranks)
    assert choice.kernel == "plain" and reason in choice.why and not (ranks[0][0].adopted or ranks[1][0].adopted)
    [line] = caplog.messages
    assert line.startswith("The bad kernel for products is set aside") and reason in line


def test_a_rank_that_lacks_an_operation_does_not_keep_it_from_the_others(start):
    assert start([kernel := Kernel("good")], []).kernel == "good" and kernel.adopted


def test_a_restart_runs_a_good_path_once_and_a_slow_one_never_unless_the_machine_has_changed(start):
    def runs(**machine):
        kernels = [Kernel("good"), Kernel("slow", 2)]
        assert start(kernels, **machine).kernel == "good"
        return [kernel.runs for kernel in kernels]

    assert (runs(), runs(), runs(machine="H200")) == ([1, 1], [1, 0], [1, 1])


def test_only_a_path_that_passes_is_prepared_at_every_start_and_failing_there_sets_it_aside(start):
    for _ in range(2):
        kernels = [Kernel("good"), Kernel("slow", 2), Kernel("half built", 0.1)]
        kernels[2].prepare.side_effect = RuntimeError("no cubin")
        assert start(kernels).kernel == "good"
        assert [kernel.prepare.call_count for kernel in kernels] == [1, 0, 1]


def test_a_path_that_no_longer_loads_is_set_aside_and_tried_again_at_the_next_start(start):
    broken = Kernel("good", result=lambda: fail("no nvcc"))
    assert [start([kernel]).kernel for kernel in (Kernel("good"), broken, Kernel("good"))] == ["good", "plain", "good"]


def test_a_path_that_faults_the_device_ends_one_start_and_no_more(start, monkeypatch):
    with monkeypatch.context() as spoiled:
        spoiled.setattr(autotuner, "is_usable", lambda device: False)
        with pytest.raises(StartupError, match=r"wild kernel for products faulted the GPU.*start again"):
            start([Kernel("wild", result=lambda: fail("an illegal memory access"))])
    choice = start([kernel := Kernel("wild")])
    assert (choice.kernel, kernel.runs) == ("plain", 0) and "illegal memory access" in choice.why


def test_a_path_that_invalidates_its_capture_ends_one_start_and_no_more(start, monkeypatch):
    def invalidate():
        """`torch.cuda.graph.__exit__` raises before it leaves the capture's stream."""
        monkeypatch.setattr(torch.cpu, "_current_stream", torch.cpu.Stream())
        fail("operation failed due to a previous error during capture")

    with pytest.raises(StartupError, match="start again"):
        start([Kernel("waits", result=invalidate)])
    choice = start([kernel := Kernel("waits")])
    assert (choice.kernel, kernel.runs) == ("plain", 0) and "during capture" in choice.why


def test_a_rank_that_fails_while_its_peer_is_in_a_collective_ends_one_start_with_its_error(tmp_path, monkeypatch):
    def choose(rank, store, groups, failing):
        group = groups[rank] = dist.ProcessGroupGloo(store, rank, 2, gloo_on_loopback())

        def add_up():
            group.allreduce([total := RIGHT.clone()]).wait()
            return total

        case = Case(lambda: fail("no multicast") if rank in failing else add_up(), add_up)
        path = dataclasses.replace(Kernel("shared").path(), cases=lambda: [case], collective=True)
        tuner = autotuner.Autotuner(Rendezvous(store, rank, 2), CPU, TrialResults(tmp_path, "H100", str(rank)))
        try:
            tuner.choose([Operation("all-reduce", "gloo", [path])])
        except StartupError as error:  # A server would now kill the peer, which here waits for gloo's timeout.
            return str(error)
        return tuner.choices[0].why

    def start(*failing):
        store, groups = dist.HashStore(), {}
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda rank: choose(rank, store, groups, failing), range(2)))

    assert start(0, 1) == ["shared: it failed (no multicast)"] * 2
    monkeypatch.setattr(autotuner, "PEER_SECONDS", 0.1)
    assert re.match(r"Rank 1 left the others waiting .* shared kernel .*no multicast.*start again", start(1)[1])
    assert start() == ["shared: it failed (no multicast)"] * 2


def gloo_on_loopback():
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=2)
    return options


@pytest.mark.parametrize(("collective", "calls"), [(True, 50), (False, 1)])
def test_a_collective_is_timed_as_many_calls_in_one_graph(monkeypatch, collective, calls):
    """Each replay waits a second for the other ranks, and each call takes a millisecond."""
    kernel, cuda = Kernel("any"), mock.MagicMock()
    monkeypatch.setattr(fast_paths, "torch", cuda)
    monkeypatch.setattr(fast_paths, "device_seconds", lambda replay, filler: 1 + (kernel.runs - 1) / 1000)
    _, seconds = fast_paths.timed(kernel, torch.device("cuda"), True, collective)
    assert seconds == pytest.approx(1 / calls + 0.001) and cuda.cuda.graph.call_count == 1


def test_a_path_that_kills_its_process_does_so_twice_and_one_interruption_is_forgiven(start):
    def status_of_a_fatal_start(name):
        process = multiprocessing.get_context("fork").Process(
            target=start, args=([Kernel(name, 1, lambda: os._exit(9))],)
        )
        process.start()
        process.join()
        return process.exitcode

    assert [status_of_a_fatal_start("fatal") for _ in range(3)] == [9, 9, 0]
    assert "2 starts ended" in start([Kernel("fatal")]).why
    for _ in range(2):
        assert status_of_a_fatal_start("interrupted") == 9
        assert start([Kernel("interrupted")]).kernel == "interrupted"


def test_other_groups_that_are_trying_the_same_path_are_not_taken_for_dead(tmp_path):
    verdicts = TrialResults(tmp_path, "H100")
    with contextlib.ExitStack() as others:
        for _ in range(3):
            others.enter_context(verdicts.trying("products"))
        assert verdicts.find("products") is None
    assert list(tmp_path.iterdir()) == []


def test_one_interruption_of_the_trials_on_several_gpus_is_one_death(tmp_path):
    def interrupt():
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as trials:
            for gpu in "abc":
                trials.enter_context(TrialResults(tmp_path, "H100", gpu).trying("products"))
            raise KeyboardInterrupt

    interrupt()
    assert TrialResults(tmp_path, "H100", "a").find("products") is None
    interrupt()
    assert "2 starts ended" in TrialResults(tmp_path, "H100", "d").find("products").fault


def test_one_bad_row_among_many_counts_and_rounding_in_a_row_of_nearly_nothing_does_not():
    expected = torch.ones(1000, 4)
    expected[0] = 1e-6
    assert relative_error(expected + 1e-5, expected) < 1e-4
    assert relative_error(expected.index_fill(0, torch.tensor([7]), 0.5), expected) == 0.5
