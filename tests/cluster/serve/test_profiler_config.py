"""vLLM's three ways of asking for profiles."""

import pytest

from latentserve.cluster.settings.sources import gather
from latentserve.workers.protocol.startup import StartupError


def test_the_json_flag_its_dotted_keys_and_the_variables_mean_the_same(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    keys = '{"profiler": "torch", "torch_profiler_dir": "traces", "torch_profiler_with_memory": true}'
    dotted = {"profiler_config.torch_profiler_dir": "traces", "profiler_config.torch_profiler_with_memory": "true"}
    assert gather({}).profiler_config is None
    monkeypatch.setenv("VLLM_TORCH_PROFILER_DIR", "traces")
    monkeypatch.setenv("VLLM_TORCH_PROFILER_WITH_PROFILE_MEMORY", "1")
    [config] = {gather(flags).profiler_config for flags in ({"profiler_config": keys}, dotted, {})}
    assert config.torch_profiler_dir == str(tmp_path / "traces")
    assert config.options["profile_memory"] and config.options["with_stack"] and not config.options["record_shapes"]


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ('{"profiler": "cuda"}', "profiler: Input should be 'torch'"),
        ('{"profiler": "torch"}', "torch_profiler_dir: Field required"),
        ('{"torch_profiler_dir": "gs://bucket"}', "not a URL"),
        ('{"torch_profiler_dir": "a", "max_iterations": 3}', "max_iterations: Extra inputs are not permitted"),
        ("traces", "a JSON object"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_its_key(value, named):
    with pytest.raises(StartupError, match=named):
        gather({"profiler_config": value})
