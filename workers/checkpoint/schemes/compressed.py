"""The config of compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Iterable

from latentserve.workers.checkpoint.schemes.encodings import FLOATS, Bytes, Encoding, Float8, Mxfp4, Nvfp4, Packed
from latentserve.workers.checkpoint.schemes.scheme import Details, Scheme, group_size, names, setting
from latentserve.workers.protocol.startup import StartupError

METHOD = "compressed-tensors"
FORMATS = {
    "int": ("pack-quantized", "int-quantized", "naive-quantized"),
    "float": ("float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


def compressed_tensors(details: Details, dtype: str) -> Scheme | None:
    """Return the scheme, or None if only activations or the KV cache are quantized."""
    setting(details.get("sparsity_config") or {}, f"Sparse {METHOD}", "format", ("dense",), "dense")
    if details.get("transform_config"):
        raise StartupError(f"{METHOD} with a transform_config is not supported; use a checkpoint without rotations.")
    by_target: dict[str, Encoding] = {}
    for group in (details.get("config_groups") or {}).values():
        if group.get("weights"):
            encoding = group_encoding(group["weights"], group.get("format") or details.get("format"), dtype)
            by_target |= dict.fromkeys(names(group, "targets"), encoding)
    if not by_target:
        return None
    ignored = set(names(details, "ignore"))
    ignored_patterns = list(patterns(ignored).values())
    target_patterns = patterns(by_target)

    def encoding_of(module: str) -> Encoding | None:
        """Find a module's encoding. Its own name wins over a pattern, and a pattern wins over its class."""
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
        if module in ignored or kind in ignored or any(pattern.match(module) for pattern in ignored_patterns):
            return None
        matched = [target for target, pattern in target_patterns.items() if pattern.match(module)]
        return next((by_target[target] for target in (module, *matched, kind) if target in by_target), None)

    usual_first = sorted(by_target, key=lambda target: target != "Linear")
    return Scheme(METHOD, tuple(dict.fromkeys(by_target[target] for target in usual_first)), encoding_of)


def patterns(targets: Iterable[str]) -> dict[str, re.Pattern[str]]:
    return {target: re.compile(target.removeprefix("re:")) for target in sorted(targets) if target.startswith("re:")}


def group_encoding(weights: Details, format: str | None, dtype: str) -> Encoding:
    number = setting(weights, METHOD, "type", tuple(FORMATS), "int")
    format = setting({"format": format}, f"{METHOD} of {number}s", "format", FORMATS[number])
    if number == "float":
        setting(weights, f"{METHOD} of floats", "symmetric", (True,), True)
    if format == "nvfp4-pack-quantized":
        setting(weights, "NVFP4", "group_size", (16,))
        return Nvfp4(
            codes="weight_packed", overall="weight_global_scale", overall_divides=True, input_scale="input_global_scale"
        )
    if format == "mxfp4-pack-quantized":
        setting(weights, "MXFP4", "group_size", (32,))
        return Mxfp4()
    band, group = scale_extent(weights)
    if number == "float":
        setting(weights, f"{METHOD} of floats", "num_bits", (8,), 8)
        return Float8(band=band, group=group)
    scale_dtype = str(weights.get("scale_dtype") or dtype).removeprefix("torch.")
    return (Packed if format == "pack-quantized" else Bytes)(
        bits=setting(weights, METHOD, "num_bits", (2, 3, 4, 5, 6, 8), 8),
        band=band,
        group=group,
        symmetric=setting(weights, METHOD, "symmetric", (True, False), True),
        reordered=str(weights.get("actorder")).lower() in ("group", "dynamic", "true"),
        scale_dtype=scale_dtype if scale_dtype in FLOATS.values() else "bfloat16",
    )


def scale_extent(weights: Details) -> tuple[int | None, int | None]:
    """The rows and the columns that share a scale."""
    implied = "group" if weights.get("group_size") else "tensor"
    strategy = setting(weights, METHOD, "strategy", ("group", "channel", "tensor", "block"), implied)
    if strategy == "block":
        rows, columns = (group_size({"group_size": size}, METHOD) for size in weights["block_structure"])
        return rows, columns
    if strategy == "group":
        return 1, group_size(weights, METHOD)
    return (1, None) if strategy == "channel" else (None, None)
