"""Streams that are spread over several LoRA adapters, beside as many on a server that has none."""

import asyncio
import dataclasses
import statistics
from pathlib import Path

import peft
import torch
import transformers
from models import lite4
from safetensors.torch import save_file
from servers import Server
from speed import REPEATS, WORKLOADS, rate

from latentserve.cluster.bench.load import Request, Target, Workload
from latentserve.kernels.folders import cache_folder

ADAPTERS, RANK = 8, 16


@dataclasses.dataclass(frozen=True)
class Spread:
    """A workload whose requests name the models in turn."""

    workload: Workload
    models: list[str]
    concurrency = None

    def conversations(self) -> list[list[Request]]:
        return [
            [dataclasses.replace(request, fields={"model": self.models[number % len(self.models)]})]
            for number, [request] in enumerate(self.workload.conversations())
        ]


def lite4_adapter(seed: int) -> Path:
    """Random factors for all that peft's `all-linear` adapts, which includes every expert and the routers."""
    folder = cache_folder() / f"lite4-adapter-{seed}"
    if not (folder / "adapter_config.json").exists():
        with torch.device("meta"):
            base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(lite4()))
            model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear"))
        shapes = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        torch.manual_seed(seed)
        folder.mkdir(exist_ok=True)
        tensors = {name: torch.randn(each.shape).mul_(0.01).bfloat16() for name, each in shapes.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        model.active_peft_config.save_pretrained(str(folder))
    return folder


def speed_of(server: Server, load: Spread) -> float:
    timings = asyncio.run(Target(server.url).run(load))
    return rate(load.workload, timings[0].sent, timings[0].chunks[0], max(timing.chunks[-1] for timing in timings))


def against_the_base() -> dict[str, float]:
    """The two servers take turns, so that a change in the machine's speed affects both."""
    names = [f"adapter-{seed}" for seed in range(ADAPTERS)]
    flags = [word for seed, name in enumerate(names) for word in ("--lora-modules", f"{name}={lite4_adapter(seed)}")]
    small = "--cache-tokens", 8192, "--host-cache-gb", 0
    with Server(lite4(), *small) as plain, Server(lite4(), *small, *flags) as adapted:
        loads = (
            (plain, Spread(WORKLOADS["batch"], [Target(plain.url).model])),
            (adapted, Spread(WORKLOADS["batch"], names)),
        )
        for server, load in loads:
            speed_of(server, Spread(Workload(ADAPTERS, 8, 2), load.models))
        rounds = [[speed_of(*each) for each in loads] for _ in range(REPEATS)]
    base, spread = map(statistics.median, zip(*rounds, strict=True))
    return {"16 streams, no adapter": base, f"16 streams, {ADAPTERS} adapters": spread, "ratio": spread / base}
