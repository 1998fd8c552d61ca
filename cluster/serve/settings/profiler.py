"""--profiler-config, with vLLM's keys."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from latentserve.cluster.serve.settings.foreign_values import json_object


def local_folder(name: str) -> str:
    """Made absolute here, because the ranks run in another folder."""
    if "://" in name:
        raise ValueError("it must be a folder, not a URL")
    return str(Path(name).expanduser().absolute())


class ProfilerConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    profiler: Literal["torch"] = "torch"
    torch_profiler_dir: Annotated[str, Field(min_length=1), AfterValidator(local_folder)]
    torch_profiler_with_stack: bool = True
    torch_profiler_with_flops: bool = False
    torch_profiler_with_memory: bool = False
    torch_profiler_record_shapes: bool = False
    torch_profiler_use_gzip: bool = True
    # These two are accepted and have no effect: only the ranks are profiled, and only their traces are written.
    ignore_frontend: bool = True
    torch_profiler_dump_cuda_time_total: bool = False

    @property
    def options(self) -> dict[str, bool]:
        """For `Profiler.start`."""
        return {
            "use_gzip": self.torch_profiler_use_gzip,
            "with_stack": self.torch_profiler_with_stack,
            "with_flops": self.torch_profiler_with_flops,
            "profile_memory": self.torch_profiler_with_memory,
            "record_shapes": self.torch_profiler_record_shapes,
        }


def read_profiler_config(value: Any) -> ProfilerConfig | None:
    if isinstance(value, ProfilerConfig | None):
        return value
    if (keys := json_object(value)) is None:
        raise ValueError('it must be a JSON object, such as {"profiler": "torch", "torch_profiler_dir": "traces"}')
    try:
        return ProfilerConfig.model_validate({str(key).replace("-", "_"): each for key, each in keys.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = "it is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise ValueError(f"{problem['loc'][0]}: {reason.removeprefix('Value error, ')}") from error


def config_in_variables(variables: dict[str, str]) -> dict[str, str] | None:
    """vLLM's earlier spelling: VLLM_TORCH_PROFILER_DIR, and a variable for each option."""
    names = {key: f"VLLM_{key.upper()}" for key in ProfilerConfig.model_fields if key.startswith("torch_")}
    names["torch_profiler_with_memory"] = "VLLM_TORCH_PROFILER_WITH_PROFILE_MEMORY"
    config = {key: variables[name] for key, name in names.items() if variables.get(name)}
    return config if "torch_profiler_dir" in config else None
