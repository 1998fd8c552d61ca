"""transformers' image processors, and the text that stands for an image in a prompt. This needs no torch.

The processors are always those for Pillow, so that installing torchvision changes no reply. The classes that write
the text need torchvision or a video processor, so the few lines are repeated here, and tested against them.
"""

import functools
import importlib
import json
import math
from typing import Any

import numpy as np
import transformers
from PIL.Image import Image, Resampling
from transformers.image_processing_backends import PilBackend
from transformers.image_utils import ChannelDimension

from latentserve.workers.models.towers import TOWERS
from latentserve.workers.protocol.startup import Vision

FIRST = ChannelDimension.FIRST
Inputs = dict[str, np.ndarray]  # The arguments of a model's `get_image_features`.


class ImageProcessor:
    family: str  # transformers' folder for it.
    name: str  # Of its class.

    def __init__(self, vision: Vision) -> None:
        self.placeholder = vision.placeholder
        self.config = json.loads(vision.config)
        self.own = self.open(json.loads(vision.processor))

    def open(self, settings: dict[str, Any]) -> Any:
        # transformers 5.17 exports Idefics3's class only if torchvision is installed, though its module needs none.
        module = importlib.import_module(f"transformers.models.{self.family}.image_processing_pil_{self.family}")
        return getattr(module, self.name).from_dict(settings)

    def text(self, width: int, height: int) -> str:
        """Return what replaces the placeholder of an image of this size."""
        raise NotImplementedError

    def parts(self, picture: Image) -> list[Inputs]:
        """Return the tower's inputs, in parts that it can encode apart."""
        return [dict(self.own(picture, return_tensors="np"))]


class Idefics3(ImageProcessor):
    """An image is cut into square tiles, and a small copy of the whole follows them."""

    family = "idefics3"
    name = "Idefics3ImageProcessorPil"

    def text(self, width: int, height: int) -> str:
        vision = transformers.Idefics3VisionConfig.from_dict(self.config["vision_config"])
        tile = self.placeholder * ((vision.image_size // vision.patch_size) // self.config.get("scale_factor", 2)) ** 2
        around = "<fake_token_around_image>"
        whole = f"{around}<global-img>{tile}{around}"
        rows, columns = (range(1, count + 1) for count in self.grid(width, height))
        lines = ("".join(f"{around}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows)
        return whole if len(rows) * len(columns) <= 1 else "\n".join([*lines, "", whole])

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Count the rows and columns of tiles. `get_number_of_image_patches` miscounts them under some settings."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if not self.own.do_image_splitting:
            return 1, 1
        if self.own.do_resize:
            height, width = get_resize_output_image_size(blank(width, height), self.own.size.longest_edge)
        side, aspect = self.own.max_image_size["longest_edge"], width / height
        count = math.ceil(max(width, height) / side)
        if width >= height:
            return math.ceil(int(count * side / aspect) / side), count
        return count, math.ceil(int(count * side * aspect) / side)

    def parts(self, picture: Image) -> list[Inputs]:
        # All tiles have one size, so padding would only add a mask that hides nothing.
        (tiles,) = self.own(picture, do_pad=False)["pixel_values"]
        return [{"pixel_values": tile[None, None]} for tile in tiles]


class Pixtral(ImageProcessor):
    family = "pixtral"
    name = "PixtralImageProcessorPil"

    def text(self, width: int, height: int) -> str:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        side = self.own.patch_size["height"]
        height, width = get_resize_output_image_size(blank(width, height), self.own.size.longest_edge, side, FIRST)
        if not (height and width):
            raise ValueError("it is too narrow for this model")
        return "[IMG_BREAK]".join([self.placeholder * (width // side)] * (height // side)) + "[IMG_END]"


class Glm(ImageProcessor):
    family = "glm5_next"
    name = "Glm5NextImageProcessorPil"

    def text(self, width: int, height: int) -> str:
        return self.placeholder * (self.own.get_number_of_image_patches(height, width) // self.own.merge_size**2)


class Kimi(ImageProcessor):
    """transformers has this processor only for torchvision, so it is put together from the steps for Pillow."""

    def open(self, settings: dict[str, Any]) -> Any:
        self.patch, self.max_patches = settings["patch_size"], settings["max_patches"]
        self.side, self.max_side = self.patch * settings["merge_size"], self.patch * settings["size"]["max_height"]
        mean, std = (settings.get(name, [0.5] * 3) for name in ("image_mean", "image_std"))
        return PilBackend(do_rescale=True, rescale_factor=1 / 255, do_normalize=True, image_mean=mean, image_std=std)

    def resized(self, width: int, height: int) -> tuple[int, int]:
        patches = max(1, width // self.patch) * max(1, height // self.patch)
        scale = min(1.0, math.sqrt(self.max_patches / patches), self.max_side / width, self.max_side / height)
        return max(1, int(width * scale)), max(1, int(height * scale))

    def text(self, width: int, height: int) -> str:
        return self.placeholder * math.prod(math.ceil(each / self.side) for each in self.resized(width, height))

    def parts(self, picture: Image) -> list[Inputs]:
        picture = picture.resize(self.resized(*picture.size), Resampling.BICUBIC)
        width, height = (each + -each % self.side for each in picture.size)
        (pixels,) = self.own(picture.crop((0, 0, width, height)))["pixel_values"]  # Cropping pads with black.
        rows, columns = height // self.patch, width // self.patch
        patches = pixels.reshape(3, rows, self.patch, columns, self.patch).transpose(1, 3, 0, 2, 4)
        grid = np.array([[1, rows, columns]])
        return [{"pixel_values": patches.reshape(-1, 3, self.patch, self.patch), "image_grid_thw": grid}]


PROCESSORS = {"idefics3": Idefics3, "pixtral": Pixtral, "glm": Glm, "kimi": Kimi}


@functools.cache
def image_processor(vision: Vision) -> ImageProcessor:
    return PROCESSORS[TOWERS[vision.family].processor](vision)


def blank(width: int, height: int) -> np.ndarray:
    """An image that has a size and takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))
