"""Whether a checkpoint takes images, and which of its files hold the tower. This needs no torch or transformers."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from latentserve.workers.checkpoint.files import INDEX, entry_file, inside, read_index, read_json, weight_files
from latentserve.workers.checkpoint.headers import read_headers
from latentserve.workers.checkpoint.pickled import as_safetensors
from latentserve.workers.models.multimodal import is_vision, text_config
from latentserve.workers.models.towers import TOWERS, TowerSpec, processor_settings, tower_config
from latentserve.workers.protocol.startup import NO_TOWER, Options, StartupError, Vision

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
PACKED = (".weight_packed", ".qweight", ".weight_scale_2")  # Only matrices of fewer than 8 bits have these tensors.
WAY_OUT = "or serve the text model alone with --language-model-only"


def find_vision(path: Path, options: Options) -> Vision | str:
    """Return how the model takes images, or a sentence that says why it takes none. `path` may be a config.json."""
    if not path.is_dir() and path.suffix != ".json":
        return "A GGUF model is served without its vision tower."
    folder = path if path.is_dir() else path.parent
    config = read_json(path / "config.json" if path.is_dir() else path)
    kind = config.get("model_type")
    if not config.get("vision_config"):
        return NO_TOWER
    if kind not in TOWERS:
        return f"The vision tower of {kind} is not supported, so it is served as a text model."
    if not is_in_transformers(kind):
        return f"The installed transformers lacks the vision tower of {kind}; upgrade it."
    if options.language_model_only:
        return "The server was started with --language-model-only."
    saved = saved_processor(folder)
    if path.is_dir() and (reason := why_unusable(folder, saved, is_whole=is_local(options))):
        return reason
    family = TOWERS[kind]
    config = tower_config(config, {"hidden_size": 0} | text_config(config))
    token = config.get(family.token_key, config.get("image_token_id", family.default_token))
    settings = processor_settings(config, saved or {})
    return Vision(kind, family.placeholder, token, json.dumps(config), json.dumps(settings, sort_keys=True))


def is_in_transformers(kind: str) -> bool:
    package = importlib.util.find_spec("transformers")
    return bool(package and package.origin and (Path(package.origin).parent / "models" / kind).is_dir())


def is_local(options: Options) -> bool:
    return not options.model or Path(options.model).expanduser().exists()


def tower_spec(path: Path, options: Options) -> TowerSpec | None:
    vision = find_vision(path, options)
    if isinstance(vision, str):
        return None
    try:
        return TOWERS[vision.family].spec(json.loads(vision.config), json.loads(vision.processor))
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise StartupError(f"The vision settings of {path} are not valid ({error!r}); fix them, {WAY_OUT}.") from error


def saved_processor(folder: Path) -> dict[str, Any] | None:
    """transformers 5 saves an image processor's settings inside the processor's, and 4 in a file of their own."""
    whole, own = (read_json(folder / name) if (folder / name).exists() else None for name in PROCESSOR_FILES)
    return (whole or {}).get("image_processor", own)


def why_unusable(folder: Path, processor: dict[str, Any] | None, is_whole: bool) -> str | None:
    """Many copies of a model lack the tower. Unless the folder `is_whole`, its weights may be yet to come."""
    if processor is None:
        return "The checkpoint has no preprocessor_config.json, so it is served as a text model."
    try:
        files = tower_tensors(folder) if is_whole else listed_tensors(folder / INDEX)
    except StartupError:  # Nothing lists the tensors yet, or the loader will report a damaged file.
        return None
    if not files or (is_whole and not all(path.exists() for path in files.values())):
        return "The checkpoint lacks its vision tower's weights, so it is served as a text model."
    if any(name.endswith(PACKED) for name in files):
        return "The checkpoint's vision tower is quantized to fewer than 8 bits, so it is served as a text model."
    return None


def tower_tensors(folder: Path) -> dict[str, Path]:
    """Return the file of each of the tower's tensors."""
    if (entry := entry_file(folder)) and entry.suffix == ".json":
        return listed_tensors(entry)
    files = weight_files(folder)
    return {each.name: path for path in files for each in read_headers(as_safetensors(path)) if is_vision(each.name)}


def listed_tower_files(folder: Path, options: Options) -> list[Path]:
    """Return the files that the index names for the tower, if the tower is served."""
    if not (folder / INDEX).exists() or isinstance(find_vision(folder, options), str):
        return []
    return sorted(set(listed_tensors(folder / INDEX).values()))


def listed_tensors(index: Path) -> dict[str, Path]:
    return {name: inside(index.parent, file) for name, file in read_index(index).items() if is_vision(name)}
