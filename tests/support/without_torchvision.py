"""Imports those of transformers' modules that need torchvision, with torch in the place of its few functions."""

import functools
import importlib
import sys
from types import SimpleNamespace

import numpy as np
import torch
from PIL.Image import Resampling
from torch.nn import functional
from transformers import image_processing_backends as backends
from transformers.utils import is_torchvision_available

STAND_INS = SimpleNamespace(
    pil_to_tensor=lambda image: torch.tensor(np.array(image)).permute(2, 0, 1),
    resize=lambda images, size, interpolation, antialias: functional.interpolate(
        images, size, mode=interpolation, antialias=antialias
    ),
    pad=lambda images, sides, fill, padding_mode: functional.pad(
        images, (sides[0], sides[2], sides[1], sides[3]), padding_mode, fill
    ),
    normalize=lambda images, mean, std, inplace: (images - mean[:, None, None]) / std[:, None, None],
    InterpolationMode=type("InterpolationMode", (), {"LANCZOS": "lanczos"}),
)


@functools.cache
def imported(module):
    """Import `transformers.models.<module>`."""
    names = [] if is_torchvision_available() else ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
    if names:
        backends.tvF, backends.pil_torch_interpolation_mapping = STAND_INS, {Resampling.BICUBIC: "bicubic"}
    sys.modules.update(dict.fromkeys(names, SimpleNamespace(functional=STAND_INS)))
    try:
        return importlib.import_module(f"transformers.models.{module}")
    finally:
        for name in names:
            del sys.modules[name]
