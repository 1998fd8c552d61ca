"""How layers are cut into stages, and `plan --nodes`, against figures worked out from R1's published shape."""

import itertools
import json
import random
import re
import shlex
from unittest import mock

import pytest
import shapes
from typer.testing import CliRunner

from latentserve.cluster.cli.arguments import read_arguments
from latentserve.cluster.cli.commands import cli
from latentserve.cluster.settings.sources import gather
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.executor.network import check_network
from latentserve.workers.planning.advice import better_split
from latentserve.workers.planning.capacity import GIB
from latentserve.workers.planning.footprint import Footprint
from latentserve.workers.planning.splits import Hardware
from latentserve.workers.planning.stages import even_cuts, split_model
from latentserve.workers.protocol.startup import Options

R1 = shapes.V3 | shapes.FP8
ROW = 7168 * 2
PLAIN, DATA = "--tensor-parallel 16", "--tensor-parallel 16 --data-parallel-attention"
STAGES = "--pipeline-parallel 2 --tensor-parallel 8"


@pytest.fixture
def plan(tmp_path):
    def run(flags, config=R1):
        (tmp_path / "config.json").write_text(json.dumps(config))
        result = CliRunner().invoke(cli, ["plan", str(tmp_path), "--bandwidth", "3350", *flags.split()])
        rows = (re.split(r"\s{2,}", line.replace(",", "")) for line in result.stdout.splitlines())
        return {name: cells for name, *cells in rows}, result

    return run


def recommended(result):
    """As `serve` reads it."""
    _, _, *words = shlex.split(result.stdout.splitlines()[-1])
    return gather([(argument.name, argument.value) for argument in read_arguments(words)])


def test_no_other_cut_has_a_lighter_heaviest_stage():
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.choice([1, 2, 30, 31]) for _ in range(rng.randint(1, 8))]
        count = rng.randint(1, len(sizes))

        def heaviest(cuts, sizes=sizes):
            return max(sum(sizes[first:end]) for first, end in itertools.pairwise(cuts))

        every = [(0, *inner, len(sizes)) for inner in itertools.combinations(range(1, len(sizes)), count - 1)]
        assert even_cuts(sizes, count) in every and heaviest(even_cuts(sizes, count)) == min(map(heaviest, every))


def test_stages_hold_every_weight_and_row_once_and_r1s_small_first_layers_count_for_little():
    options = Options(device="cuda", pipeline_parallel=2, speculate="off")
    stages = split_model(declared_model(R1), options, 1)
    assert [stage.own_layers for stage in stages] == [range(32), range(32, 61)]  # 29 layers of experts each.
    parts = [Footprint.of(stage, options, 0, 1) for stage in stages]
    assert sum(part.parameters for part in parts) == Footprint.of(declared_model(R1), options, 0, 1).parameters
    assert [part.token_bytes for part in parts] == [32 * 576 * 2, 29 * 576 * 2]


def test_the_table_counts_what_crosses_the_link(plan):
    rows, result = plan("--nodes 2 --link-gbps 10 --link-latency-us 100")
    assert {name: rows[name][2:4] for name in (PLAIN, DATA, STAGES)} == {
        PLAIN: [f"{122 * ROW / 1e3:.0f}", "122"],
        DATA: [f"{61 * ROW / 1e3:.0f}", "122"],
        STAGES: ["14", "2"],
    }
    assert float(rows[PLAIN][4]) == pytest.approx(1 / (122 * 100e-6 + 122 * ROW / 1.25e9 + 2.5e9 / 3350e9), rel=0.05)
    assert float(rows[PLAIN][5]) < 1.25e9 / (122 * ROW)
    assert int(rows[DATA][1]) > 8 * int(rows[PLAIN][1])
    assert rows["--groups 2 --tensor-parallel 8"][4] == "no room"
    assert "limits in tokens/s, not forecasts" in result.stdout


def test_no_limit_is_above_what_the_link_carries(plan):
    rows, _ = plan("--nodes 2 --link-gbps 0.1")
    assert float(rows[STAGES][5]) == pytest.approx(0.1e9 / 8 / ROW, abs=1)
    assert float(rows[DATA][4]) <= float(rows[PLAIN][4])


def test_a_split_that_serve_would_refuse_is_not_listed(plan):
    rows, _ = plan("--nodes 4 --shard-cache", shapes.V2_LITE)
    assert "--groups 2 --tensor-parallel 16" in rows and "--tensor-parallel 32" not in rows


@pytest.mark.parametrize(
    ("flags", "config", "expected"),
    [
        ("--nodes 2 --link-gbps 25", R1, {"pipeline_parallel": 2, "tensor_parallel": 8, "nodes": 2}),
        ("--nodes 2 --max-num-seqs 4096", R1, {"data_parallel_attention": True, "max_num_seqs": 4096}),
        ("--nodes 2 --gpu-memory 141 --max-context 32k", R1, {"groups": 2, "max_context": 32000}),
        ("--nodes 2 --gpus-per-node 1 --gpu-memory 24", shapes.V2_LITE, {"pipeline_parallel": 2, "groups": 1}),
    ],
)
def test_the_recommended_command_is_one_that_serve_takes(plan, flags, config, expected):
    settings = recommended(plan(flags, config)[1])
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nodes 1", "No split leaves room"),
        ("--nodes 2 --tensor-parallel 8", "--nodes compares all the splits, and --tensor-parallel names one"),
        ("--pipeline-parallel 62", "the model has 61 layers"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(plan, flags, message):
    assert message in str(plan(flags)[1].exception)


def test_one_split_is_planned_with_its_stages(plan):
    rows, result = plan(f"{STAGES} --data-parallel-attention")
    assert result.exception is None and rows["layers of each stage"] == ["0 to 31 32 to 60"]


def test_a_slow_network_gets_the_name_of_a_better_split_and_a_fast_one_does_not():
    def advice(round_trip, link, **split):
        hardware = Hardware(2, 8, 80 * GIB, 3350e9, link, round_trip)
        return better_split(declared_model(R1), Options(device="cuda", **split), hardware)

    assert re.search(rf"takes 0.2 ms, and a token needs 122.* with {STAGES} the", advice(200e-6, 1e9))
    assert STAGES in advice(50e-6, 12.5e9, max_num_seqs=1024)
    assert advice(5e-6, 400e9) is None
    assert advice(200e-6, 1e9, pipeline_parallel=2) is None


@pytest.mark.parametrize(("stages", "hosts"), [(3, "aaaaaaaabbbbbbb"), (2, "aaaaaaaabbbb"), (1, "aab")])
def test_a_group_that_lies_unevenly_on_its_nodes_is_told_so(stages, hosts):
    seat = mock.Mock(rank=0, size=len(hosts), **{"rendezvous.all_gather.return_value": list(hosts)})
    ranks = mock.Mock(size=len(hosts) // stages)
    assert "unevenly on 2 nodes" in check_network(seat, Options(), declared_model(R1), ranks, None, None, 1.0)
