"""The vision towers that transformers has, and the memory that each takes. This needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]
ENCODER_CACHE_BYTES = 256 << 20  # Rank 0 keeps this much of recent images' rows on the host.


@dataclass(frozen=True, slots=True)
class TowerSpec:
    parameters: int  # With the projector's.
    activations: int  # The most values that are held at once while the largest part of an image is encoded.


@dataclass(frozen=True, slots=True)
class TowerFamily:
    prefix: str  # Of the names of transformers' config and model classes.
    processor: str  # The kind of its image processor, in `vision/processors.py`.
    placeholder: str
    token_key: str  # Where config.json has the placeholder's ID,
    default_token: int  # and what transformers assumes if it has none.
    spec: Callable[[Settings, Settings], TowerSpec]  # From `tower_config` and the processor's settings.


def transformer(vision: Settings, matrices: int, others: int, patches: int, copies: int = 0) -> TowerSpec:
    """Estimate a tower whose MLPs have this many matrices. `copies` counts the layers' outputs that it keeps."""
    hidden, inner = vision["hidden_size"], vision["intermediate_size"]
    patch = 3 * vision["patch_size"] ** 2 * vision.get("temporal_patch_size", 1)
    layers = vision["num_hidden_layers"] * hidden * (4 * hidden + matrices * inner)
    return TowerSpec(layers + patch * hidden + others, patches * (3 * patch + (10 + copies) * hidden + 3 * inner))


def idefics3(config: Settings, processor: Settings) -> TowerSpec:
    vision = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
    vision |= {"patch_size": 32} | config["vision_config"]
    patches = (vision["image_size"] // vision["patch_size"]) ** 2
    connector = config.get("scale_factor", 2) ** 2 * config["text_config"]["hidden_size"]
    return transformer(vision, 2, vision["hidden_size"] * (patches + connector), patches)


def pixtral(config: Settings, processor: Settings) -> TowerSpec:
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "patch_size": 16}
    vision |= config["vision_config"]
    hidden, text = vision["hidden_size"], config["text_config"]["hidden_size"]
    projector = (config.get("spatial_merge_size", 2) * hidden) ** 2 + (hidden + text) * text
    patches = (processor["size"]["longest_edge"] // vision["patch_size"]) ** 2
    spec = transformer(vision, 3, projector, patches, copies=vision["num_hidden_layers"])
    return TowerSpec(spec.parameters, spec.activations + patches**2)  # transformers builds a mask of all pairs.


def kimi(config: Settings, processor: Settings) -> TowerSpec:
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "patch_size": 14}
    vision |= {"pos_emb_height": 64, "pos_emb_width": 64} | config["vision_config"]
    merged = vision["hidden_size"] * processor["merge_size"] ** 2
    positions = vision["pos_emb_height"] * vision["pos_emb_width"] * vision["hidden_size"]
    projector = merged * (merged + config["text_config"]["hidden_size"])
    return transformer(vision, 2, positions + projector, processor["max_patches"])


def glm(config: Settings, processor: Settings) -> TowerSpec:
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "patch_size": 14, "temporal_patch_size": 2}
    vision |= {"projection_intermediate_size": 10240, "spatial_merge_size": 2} | config["vision_config"]
    merged, text = vision["spatial_merge_size"] ** 2, config["text_config"]["hidden_size"]
    projector = text * (merged * vision["hidden_size"] + text + 3 * vision["projection_intermediate_size"])
    patches = merged * processor.get("max_image_tokens", 8000)
    return transformer(vision | {"num_hidden_layers": vision["depth"]}, 3, projector, patches)


TOWERS = {
    "glm5_next": TowerFamily("Glm5Next", "glm", "<|image|>", "image_token_id", 154854, glm),
    "idefics3": TowerFamily("Idefics3", "idefics3", "<image>", "image_token_id", 128257, idefics3),
    "kimi_k25": TowerFamily("Kimi_K25", "kimi", "<|media_pad|>", "image_token_id", 163605, kimi),
    "mistral3": TowerFamily("Mistral3", "pixtral", "[IMG]", "image_token_index", 10, pixtral),
    "mistral_large4": TowerFamily("MistralLarge4", "pixtral", "[IMG]", "image_token_index", 10, pixtral),
    "smolvlm": TowerFamily("SmolVLM", "idefics3", "<image>", "image_token_id", 128257, idefics3),
}
# Moonshot's names for settings, and transformers'. transformers ignores the former, since its defaults are K2.5's.
KIMI_TOWER = {
    "vt_hidden_size": "hidden_size", "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads", "vt_num_hidden_layers": "num_hidden_layers",
    "init_pos_emb_height": "pos_emb_height", "init_pos_emb_width": "pos_emb_width", "init_pos_emb_time": "pos_emb_time",
}  # fmt: skip
KIMI_PROJECTOR = {"mm_hidden_size": "projection_hidden_size", "projector_ln_eps": "projection_layer_norm_eps"}
KIMI_PROCESSOR = {
    "in_patch_limit": "max_patches", "merge_kernel_size": "merge_size", "patch_size": "patch_size",
    "image_mean": "image_mean", "image_std": "image_std",
}  # fmt: skip


def tower_config(config: Settings, text: Settings) -> Settings:
    """Return the config in transformers' terms, with only what a projector reads of the text model's."""
    vision = {key: value for key, value in config["vision_config"].items() if not key.startswith("_")}
    outer = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    if config["model_type"] == "kimi_k25":
        published = renamed(config, {"media_placeholder_token_id": "image_token_id"})
        outer = published | renamed(vision, KIMI_PROJECTOR) | outer
        vision = renamed(vision, KIMI_TOWER) | vision
    read = {key: text[key] for key in ("hidden_size", "rms_norm_eps") if key in text}
    return outer | {"vision_config": vision, "text_config": read}


def processor_settings(config: Settings, saved: Settings) -> Settings:
    """Return the image processor's settings in transformers' terms, with those that follow from the tower's config."""
    kind = TOWERS[config["model_type"]].processor
    if kind == "pixtral":  # PixtralProcessor has an image resized to whole merged patches.
        side = config["vision_config"].get("patch_size", 16) * config.get("spatial_merge_size", 2)
        return {"size": {"longest_edge": 1024}} | saved | {"patch_size": {"height": side, "width": side}}
    if kind == "kimi":
        published = saved.get("media_proc_cfg", {})
        side = published.get("patch_limit_on_one_side", 512)
        defaults = {"max_patches": 16384, "merge_size": 2, "patch_size": 14, "size": {"max_height": side}}
        return defaults | renamed(published, KIMI_PROCESSOR) | saved
    return saved


def renamed(settings: Settings, names: dict[str, str]) -> Settings:
    return {new: settings[old] for old, new in names.items() if old in settings}
