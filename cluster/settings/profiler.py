"""The value of --profiler-config, which has vLLM's keys."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def local_folder(name: str) -> str:
    """The path is made absolute here, because the ranks run in another folder."""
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
        """The arguments of `Profiler.start`."""
        return {
            "use_gzip": self.torch_profiler_use_gzip,
            "with_stack": self.torch_profiler_with_stack,
            "with_flops": self.torch_profiler_with_flops,
            "profile_memory": self.torch_profiler_with_memory,
            "record_shapes": self.torch_profiler_record_shapes,
        }


def config_in_variables(variables: dict[str, str]) -> dict[str, str] | None:
    """Reads vLLM's earlier form of the flag: VLLM_TORCH_PROFILER_DIR, and a variable for each option."""
    names = {key: f"VLLM_{key.upper()}" for key in ProfilerConfig.model_fields if key.startswith("torch_")}
    names["torch_profiler_with_memory"] = "VLLM_TORCH_PROFILER_WITH_PROFILE_MEMORY"
    config = {key: variables[name] for key, name in names.items() if variables.get(name)}
    return config if "torch_profiler_dir" in config else None
