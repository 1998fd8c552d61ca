"""Reads the quantization scheme from a config.json, with one function for each quantization method."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import replace

from latentserve.kernels.formats import FP8
from latentserve.workers.checkpoint.schemes.compressed import compressed_tensors
from latentserve.workers.checkpoint.schemes.encodings import Awq, Encoding, Float8, Gptq, Mxfp4, Nvfp4
from latentserve.workers.checkpoint.schemes.scheme import Details, Scheme, group_size, in_layer, names, setting
from latentserve.workers.protocol.startup import StartupError

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
ROUTED_EXPERT = re.compile(r"(?:model\.)?(?P<layer>.+)\.mlp\.experts\.")
MODELOPT_NVFP4 = Nvfp4(overall="weight_scale_2", overall_divides=False, input_scale="input_scale")


def declared_scheme(config: Details) -> Scheme | None:
    given = next((config[key] for key in CONFIG_KEYS if config.get(key)), None)
    if given is None:
        return None
    details = given if isinstance(given, dict) else {"quant_method": given}
    method = details.get("quant_method") or ("modelopt" if "quant_algo" in details else None)
    read = METHODS.get(str(method).lower().replace("_", "-"))
    if read is None:
        raise StartupError(
            f"The quantization {method or details!r:.200} is not supported; these are: {', '.join(METHODS)}, and GGUF."
        )
    try:
        details = {"expert_dtype": config.get("expert_dtype")} | details  # DeepSeek V4 states it at the top level.
        return read(details, str(config.get("dtype") or config.get("torch_dtype")))
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"The quantization_config of {method!r} is not valid: {error!r}.") from error


def fp8(details: Details, dtype: str) -> Scheme:
    """DeepSeek's routed experts may be MXFP4, which NVIDIA's copies replace with NVFP4 in the layers that they list."""
    blocks = details.get("weight_block_size", "unstated")  # null stands for one scale for each matrix.
    if blocks not in ([FP8.block] * 2, [32, 32], None) or details.get("fmt", "e4m3") != "e4m3":
        raise StartupError(
            "FP8 is supported as e4m3 in blocks of 128 by 128 or 32 by 32, or with a weight_block_size of null; "
            f"config.json has the format {details.get('fmt', 'e4m3')!r:.50} and the blocks {blocks!r:.50}."
        )
    extent = blocks[0] if blocks else None
    powers_of_two = details.get("scale_fmt") == "ue8m0"
    encoding = Float8(band=extent, group=extent, scales="weight_scale_inv", powers_of_two=powers_of_two)
    left = {*names(details, "modules_to_not_convert"), *names(details, "ignored_layers")}
    mxfp4 = Mxfp4(codes=encoding.codes, scales=encoding.scales)
    experts = mxfp4 if setting(details, "FP8", "expert_dtype", ("fp4", "fp8"), "fp8") == "fp4" else encoding
    listed = details.get("quantized_layers") or {}
    replaced = {name: MODELOPT_NVFP4 for name in listed if setting(listed[name], "FP8", "quant_algo", ("NVFP4",))}

    def encoding_of(module: str) -> Encoding | None:
        """An entry names a module's parent, or the module by the last parts of its name."""
        path = module.split(".")
        ends = (".".join(part) for cut in range(len(path)) for part in (path[:cut], path[cut:]))
        if not in_layer(module) or (left and not left.isdisjoint(ends)):
            return None
        expert = ROUTED_EXPERT.match(module)
        return replaced.get(f"{expert['layer']}.ffn.experts", experts) if expert else encoding

    declared = dict.fromkeys([encoding, MODELOPT_NVFP4 if replaced else experts])
    return Scheme("", tuple(declared), encoding_of, (encoding, mxfp4))


def awq(details: Details, dtype: str) -> Scheme:
    setting(details, "AWQ", "bits", (4,), 4)
    setting(details, "AWQ", "zero_point", (True,), True)
    for key in ("version", "format", "checkpoint_format"):
        setting(details, "AWQ", key, ("gemm",), "gemm")
    if details.get("backend") == "llm-awq":
        raise StartupError("AWQ with backend 'llm-awq' is not supported; use a checkpoint in AutoAWQ's 'gemm' layout.")
    encoding = Awq(group=group_size(details, "AWQ", 128))
    left = names(details, "modules_to_not_convert")

    def encoding_of(module: str) -> Encoding | None:
        return encoding if in_layer(module) and not any(part in module for part in left) else None

    return Scheme("AWQ", (encoding,), encoding_of)


def gptq(details: Details, dtype: str) -> Scheme:
    usual = gptq_encoding(details)
    # GPTQModel's exceptions, of which the first that matches counts. "-:" leaves a module as it is.
    exceptions = [
        (re.compile(re.sub("^[+-]:", "", key)), None if key.startswith("-:") else gptq_encoding(details | changes))
        for key, changes in (details.get("dynamic") or {}).items()
    ]
    listed = tuple(f".{name}" for step in details.get("modules_in_block_to_quantize") or [] for name in step)

    def encoding_of(module: str) -> Encoding | None:
        if in_layer(module):
            is_quantized = not listed or module.endswith(listed)
        else:
            is_quantized = module == "lm_head" and bool(details.get("lm_head"))
        if not is_quantized:
            return None
        return next((encoding for pattern, encoding in exceptions if pattern.match(module)), usual)

    return Scheme("GPTQ", (usual, *(encoding for _, encoding in exceptions if encoding)), encoding_of)


def gptq_encoding(details: Details) -> Gptq:
    setting(details, "GPTQ", "is_marlin_format", (False,), False)
    version = setting(details, "GPTQ", "checkpoint_format", ("gptq", "gptq_v2"), details.get("format") or "gptq")
    group = group_size(details, "GPTQ", 128)
    return Gptq(
        bits=setting(details, "GPTQ", "bits", (2, 3, 4, 8)),
        group=group,
        reordered=bool(group and details.get("desc_act") and not details.get("static_groups")),
        zero_shortfall=1 if version == "gptq" else 0,
    )


def modelopt(details: Details, dtype: str) -> Scheme | None:
    """Return the scheme, or None if only the KV cache is quantized."""
    details = details | (details.get("quantization") or {})
    if details["quant_algo"] is None:
        return None
    encoding: Encoding = Float8(band=None, group=None)
    algorithm = setting(details, "ModelOpt", "quant_algo", ("NVFP4", "W4A16_NVFP4", "FP8"))
    if algorithm != "FP8":
        setting(details, "NVFP4", "group_size", (16,), 16)
        encoding = MODELOPT_NVFP4 if algorithm == "NVFP4" else replace(MODELOPT_NVFP4, input_scale=None)
    globs = [*names(details, "exclude_modules"), *names(details, "ignore"), "model.embed_tokens"]
    skipped = re.compile("|".join(map(fnmatch.translate, globs)))
    return Scheme("", (encoding,), lambda module: None if skipped.match(module) else encoding)


# The keys are values of `quant_method`. Each function also takes the config's dtype.
METHODS: dict[str, Callable[[Details, str], Scheme | None]] = {
    "fp8": fp8,
    "compressed-tensors": compressed_tensors,
    "awq": awq,
    "gptq": gptq,
    "modelopt": modelopt,
}
