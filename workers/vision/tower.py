"""Runs transformers' vision tower and projector on rank 0."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from latentserve.workers.checkpoint.tower_reader import read_tower
from latentserve.workers.protocol.pictures import open_picture
from latentserve.workers.protocol.startup import Vision
from latentserve.workers.vision.loading import converted, load_model
from latentserve.workers.vision.processors import image_processor


@dataclass(frozen=True, slots=True)
class Part:
    """What the tower encodes in one call: an image, or one of its tiles."""

    inputs: dict[str, Tensor]
    rows: int


class Tower:
    def __init__(self, model: Any, vision: Vision, dtype: torch.dtype, threads: int, fingerprint: str) -> None:
        self.model = model
        self.vision = vision
        self.processor = image_processor(vision)
        self.dtype = dtype  # Of the rows.
        self.threads = threads
        self.fingerprint = fingerprint  # The model's own fingerprint leaves the tower out.

    def preprocess(self, data: bytes) -> list[Part]:
        """Turn an image's file into parts whose rows, in order, are the image's. Any thread may call this."""
        picture = open_picture(data)
        parts = self.processor.parts(picture)
        rows = self.processor.text(*picture.size).count(self.processor.placeholder) // len(parts)
        return [Part({name: torch.from_numpy(each) for name, each in part.items()}, rows) for part in parts]

    @torch.inference_mode()
    def encode(self, part: Part) -> Tensor:
        """Return [part.rows, hidden]."""
        inputs = {name: each.to(self.model.device) for name, each in part.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.model.dtype)
        before = torch.get_num_threads()  # The CPU kernels have their own threads, and leave torch only one.
        torch.set_num_threads(self.threads)
        try:
            features = self.model.get_image_features(**inputs, return_dict=True).pooler_output
        finally:
            torch.set_num_threads(before)
        return features[0].reshape(part.rows, self.model.config.text_config.hidden_size).to(self.dtype)

    @torch.no_grad()
    def update(self, saved: dict[str, Tensor], received: dict[str, Tensor]) -> None:
        """Take a checkpoint's weights, with those that a trainer has sent since in their place."""
        weights = load_model(saved, self.vision, self.model.dtype).state_dict()
        self.model.load_state_dict(weights | (converted(received, self.vision, self.model.dtype) if received else {}))
        self.fingerprint = fingerprint(self.vision, saved, received)


def load_tower(folder: Path, vision: Vision, dtype: torch.dtype, device: torch.device, threads: int) -> Tower:
    weights = read_tower(folder)
    model = load_model(weights, vision, tower_dtype(dtype, device)).to(device)
    return Tower(model, vision, dtype, threads, fingerprint(vision, weights))


def tower_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A CPU without instructions for bfloat16 multiplies it several times slower than float32."""
    has_bfloat16 = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return dtype if device.type != "cpu" or has_bfloat16 else torch.float32


def fingerprint(vision: Vision, *sources: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(vision.config.encode())
    for weights in sources:
        for name in sorted(weights):
            digest.update(name.encode())
            digest.update(weights[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
