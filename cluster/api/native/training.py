"""--training-api: the routes by which a trainer steers the server. All but the update from a folder are vLLM's."""

from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel, ConfigDict, Field, model_validator

from latentserve.cluster.api.access import require_admin
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json, Lenient
from latentserve.workers.protocol.messages import Refusal

CALL_SECONDS = 6 * 3600  # A pause may wait for long replies. The ranks' own timeouts bound every other call.
# Trainers repeat a call after a 500, which cannot mend a failed update.
STATUSES = {"invalid": 400, "missing": 409, "failed": 409, "error": 503}
PauseMode = Literal["abort", "wait", "keep"]
Label = Annotated[str, Field(min_length=1, max_length=256, coerce_numbers_to_str=True)]


class InitInfo(BaseModel):
    model_config = ConfigDict(extra="allow")  # The ranks read the other fields.

    master_address: str = Field(min_length=1, max_length=256)
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(1, ge=1, le=1 << 20)
    world_size: int = Field(ge=2, le=1 << 20)


class UpdateInfo(Lenient):
    names: list[str] = Field(min_length=1)
    dtype_names: list[str]
    shapes: list[list[Annotated[int, Field(ge=0, le=1 << 40)]]]

    @model_validator(mode="after")
    def check_lengths(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long.")
        return self


class Init(Lenient):
    init_info: InitInfo


class Update(Lenient):
    update_info: UpdateInfo


class Finish(Lenient):
    weight_version: Label | None = None


class FromDisk(Finish):
    model_path: str = Field(min_length=1, max_length=4096)


class NewVersion(Lenient):
    new_version: Label


class Aborts(Lenient):
    request_ids: list[str] = []


class Target:
    """The model that a call is for. Every route depends on this, and so admits only admins."""

    def __init__(self, generator: Generator) -> None:
        self.settings = generator.settings
        self.router = generator.router

    async def call(self, method: str, *arguments: Any) -> Any:
        result = await self.router.ask("train", self.router.pool, method, *arguments, timeout=CALL_SECONDS)
        if isinstance(result, Refusal):
            raise ApiError(result.args[0], status=STATUSES[result.args[1]])
        return result

    async def facts(self, *names: str) -> Json:
        described = await self.call("describe")
        return {name: described[name] for name in names}


async def find_target(request: Request, model: str | None = None) -> Target:
    require_admin(request.state.context.caller)
    return Target(request.app.state.models.versions_of(model)[0])


Model = Annotated[Target, Depends(find_target)]


def training_routes(models: Models) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)
    add_scheduling_routes(routes)
    add_weight_routes(routes)

    @routes.get("/server_info")
    async def server_info(target: Model) -> Json:
        """The parts of vLLM's configuration that trainers read."""
        settings = target.settings
        groups = [group for group in (await models.ask("describe"))["groups"] if group["model"] == settings.name]
        model = {
            "model": settings.name,
            "dtype": "torch." + next((group["dtype"] for group in groups if group["dtype"]), settings.dtype),
            "quantization": settings.quantization,
            "logprobs_mode": settings.logprobs_mode,
            "return_sampling_mask": False,
        }
        parallel = {
            "tensor_parallel_size": settings.options.tensor_parallel,
            "pipeline_parallel_size": settings.pipeline_parallel,
            "data_parallel_size": 1,  # Trainers take more to mean that a call reaches only one copy of the model.
        }
        lora = {"max_lora_rank": settings.max_lora_rank, "max_loras": settings.max_loras}
        config = {
            "model_config": model,
            "parallel_config": parallel,
            "lora_config": lora if settings.enable_lora else None,
            "weight_transfer_config": {"backend": "nccl" if settings.device == "cuda" else "gloo"},
        }
        return {"vllm_config": config}

    return routes


def add_scheduling_routes(routes: APIRouter) -> None:
    @routes.post("/pause")
    async def pause(target: Model, mode: PauseMode = "abort", clear_cache: bool = True) -> Json:
        await target.call("pause", mode, clear_cache)
        return {"status": "paused"}

    @routes.post("/resume")
    async def resume(target: Model) -> Json:
        await target.call("resume")
        return {"status": "resumed"}

    @routes.get("/is_paused")
    async def is_paused(target: Model) -> Json:
        return await target.facts("is_paused")

    @routes.post("/abort_requests")
    async def abort_requests(target: Model, body: Aborts) -> Json:
        return {"status": "aborted", "aborted": await target.call("abort", body.request_ids)}

    @routes.post("/sleep")
    async def sleep(target: Model, level: Annotated[int, Query(ge=0, le=2)] = 1, mode: PauseMode = "abort") -> Json:
        await target.call("sleep", level, mode)
        return {"status": "sleeping", "level": level}

    @routes.post("/wake_up")
    async def wake_up(
        target: Model, tags: Annotated[list[Literal["weights", "kv_cache", "scheduling"]] | None, Query()] = None
    ) -> Json:
        return {"status": "awake" if await target.call("wake", tags or []) else "sleeping", "tags": tags}

    @routes.get("/is_sleeping")
    async def is_sleeping(target: Model) -> Json:
        return await target.facts("is_sleeping")

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache(target: Model) -> Json:
        await target.call("reset_prefix_cache")
        return {"success": True}

    @routes.post("/reset_encoder_cache")
    async def reset_encoder_cache(target: Model) -> Json:
        """TRL calls this after every update. Encoded images are kept by the tower's weights, so none is stale."""
        return {"success": True}


def add_weight_routes(routes: APIRouter) -> None:
    @routes.get("/get_world_size")
    async def get_world_size(target: Model) -> Json:
        return await target.facts("world_size")

    @routes.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(target: Model, body: Init) -> Json:
        await target.call("join", body.init_info.model_dump())
        return {"message": "Weight transfer initialized"}

    @routes.post("/shutdown_weight_transfer_engine")
    async def shutdown_weight_transfer_engine(target: Model) -> Json:
        await target.call("leave")
        return {"message": "Weight transfer shut down"}

    @routes.post("/start_weight_update")
    async def start_weight_update(target: Model) -> Json:
        await target.call("start")
        return {"message": "Weight update started"}

    @routes.post("/update_weights")
    async def update_weights(target: Model, body: Update) -> Json:
        await target.call("receive", body.update_info.names, body.update_info.dtype_names, body.update_info.shapes)
        return {"message": "Weights updated"}

    @routes.post("/finish_weight_update")
    async def finish_weight_update(target: Model, body: Finish) -> Json:
        await target.call("finish", body.weight_version)
        return {"message": "Weight update finished"}

    @routes.post("/update_weights_from_disk")
    async def update_weights_from_disk(target: Model, body: FromDisk) -> Json:
        await target.call("load", body.model_path, body.weight_version)
        return {"success": True} | await target.facts("weight_version")

    @routes.post("/update_weight_version")
    async def update_weight_version(target: Model, body: NewVersion) -> Json:
        await target.call("label", body.new_version)
        return {"success": True, "new_version": body.new_version}

    @routes.get("/weight_info")
    async def weight_info(target: Model) -> Json:
        return await target.facts("weight_version", "joined", "stale_groups")
