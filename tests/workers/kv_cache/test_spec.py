import subprocess
import sys

import pytest
import shapes
from engines import open_rank

from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.planning.capacity import Footprint
from latentserve.workers.protocol.startup import Options


def test_a_token_of_deepseek_v3_takes_576_values_in_each_of_61_layers():
    assert declared_model(shapes.V3).cache_spec("bfloat16").token_bytes == 70_272


@pytest.mark.parametrize("config", [shapes.V3, shapes.V32, shapes.QWEN3, shapes.QWEN3 | {"head_dim": 64}, shapes.DEMO])
def test_an_fp8_cache_holds_at_least_1_7_times_the_tokens(config):
    wide, rounded = (declared_model(config).cache_spec("bfloat16", fp8).token_bytes for fp8 in (False, True))
    assert wide / rounded >= 1.7


@pytest.mark.parametrize(
    ("model", "dtype", "cache"), [("v3", "bfloat16", "auto"), ("qwen3", "float32", "auto"), ("glm5", "float32", "fp8")]
)
def test_the_plan_counts_the_bytes_that_a_rank_allocates(checkpoint, model, dtype, cache):
    options = {"dtype": dtype, "kv_cache_dtype": cache}
    runner = open_rank(checkpoint(model), cache_tokens=64, max_num_seqs=1, **options).runner
    planned = Footprint.of(runner.decoder.model, Options(**options), 0, 1)
    assert sum(buffer.rows.nbytes for buffer in runner.cache.buffers.values()) == 64 * planned.token_bytes


def test_planning_needs_no_torch():
    code = "import sys, latentserve.workers.planning.capacity; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
