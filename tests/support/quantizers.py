"""Quantize a model's tensors as each method's own tool stores them.

Each function takes the matrices by module and a `quantization_config`. For each module that it quantizes, it yields
its name, its tensors by the last part of their names, and the float32 matrix that they stand for.
"""

import re
import zlib

import numpy as np
import torch
import torch.nn.functional as F

from latentserve.workers.check.random_weights import fp8_blocks


def group(targets, format, **weights):
    return {"targets": targets, "format": format, "weights": weights}


def compressed(*groups, ignore=()):
    groups = {f"group_{number}": each for number, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def by_compressed_tensors(matrices, details):
    """The package chooses the modules, and packs and dequantizes them."""
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    root = torch.nn.Module()
    modules = {name: add_module(root, name, weight) for name, weight in matrices.items()}
    apply_quantization_config(root, QuantizationConfig.model_validate(details), show_progress=False)
    for name, module in modules.items():
        if scheme := getattr(module, "quantization_scheme", None):
            calibrate(module, scheme.weights)
            compress_module(module)
            tensors = {key: tensor.contiguous() for key, tensor in module.state_dict().items()}
            yield name, tensors, widen_compressed(tensors, scheme)


def add_module(root, name, weight):
    *path, last = name.split(".")
    for step in path:
        if not hasattr(root, step):
            root.add_module(step, torch.nn.Module())
        root = getattr(root, step)
    is_table = last == "embed_tokens"
    module = torch.nn.Embedding(*weight.shape) if is_table else torch.nn.Linear(*weight.shape[::-1], bias=False)
    module.weight.data = weight.clone()
    root.add_module(last, module)
    return module


def calibrate(module, args):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = module.weight.data
    rows, columns = weight.shape
    extents = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}
    band, width = extents.get(args.strategy, (1, args.group_size))
    tiles = F.pad(weight, (0, -columns % width, 0, -rows % band)).unflatten(1, (-1, width)).unflatten(0, (-1, band))
    overall = None
    if args.strategy == "tensor_group":
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, overall)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape)
    module.weight_zero_point.data = zero.reshape(module.weight_scale.shape)


def widen_compressed(tensors, scheme):
    """The package dequantizes to the scales' dtype, and NVFP4 to bf16. Here it is asked for float32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scale = tensors["weight_scale"].float()
    if "weight_global_scale" in tensors:
        rows, pairs = tensors["weight_packed"].shape
        levels = unpack_fp4_from_uint8(tensors["weight_packed"], rows, 2 * pairs, dtype=torch.float32)
        return dequantize(levels, scale, args=scheme.weights, global_scale=tensors["weight_global_scale"])
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
    if tensors["weight_scale"].dtype == torch.uint8:  # MXFP4, all of whose values bf16 holds exactly.
        return compressor.decompress(tensors, scheme)["weight"].float()
    return compressor.decompress(tensors | {"weight_scale": scale}, scheme)["weight"]


def by_modelopt(matrices, details):
    """Its NVFP4 is that of compressed-tensors, but for the names and a reciprocal."""
    nvfp4 = group(["Linear"], "nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)
    nvfp4["weights"]["scale_dtype"] = "torch.float8_e4m3fn"
    ignore = [f"re:{glob.replace('*', '.*')}$" for glob in details["exclude_modules"]]
    for name, tensors, meant in by_compressed_tensors(matrices, compressed(nvfp4, ignore=ignore)):
        tensors["weight"] = tensors.pop("weight_packed")
        tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")[0]
        yield name, tensors | {"input_scale": torch.tensor(0.5)}, meant


def round_by_groups(weight, bits, order):
    """Codes [outputs, inputs], scales and zero points [outputs, groups], and what they stand for."""
    groups = [weight[:, order == number].float() for number in range(int(order.max()) + 1)]
    top = 2**bits - 1
    scales = torch.stack([(each.amax(1) - each.amin(1)) / top for each in groups], dim=1).half()
    zeros = (torch.stack([-each.amin(1) for each in groups], dim=1) / scales).round().clamp(0, top)
    codes = (weight / scales[:, order] + zeros[:, order]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, order]) * scales[:, order].float()


def words(codes, bits):
    """Each row's codes, one bit after another."""
    stream = np.unpackbits(codes.byte().numpy()[..., None], axis=2, count=bits, bitorder="little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4"))


def awq_words(codes):
    return words(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)


def by_awq(matrices, details):
    for name, weight in matrices.items():
        if "_proj" in name and not any(part in name for part in details.get("modules_to_not_convert") or []):
            order = torch.arange(weight.shape[1]) // details["group_size"]
            codes, scales, zeros, meant = round_by_groups(weight, 4, order)
            tensors = {"qweight": awq_words(codes), "qzeros": awq_words(zeros), "scales": scales.T.contiguous()}
            yield name, tensors, meant


def by_gptq(matrices, details):
    bits = details["bits"]
    shortfall = details.get("checkpoint_format") != "gptq_v2"
    for name, weight in matrices.items():
        if "_proj" in name or (name == "lm_head" and details.get("lm_head")):
            outputs, inputs = weight.shape
            # Matrices that read one input have one order.
            source = torch.Generator().manual_seed(zlib.crc32(re.sub(r"\b(gate|up|q|k|v)_proj", "", name).encode()))
            places = torch.randperm(inputs, generator=source) if details.get("desc_act") else torch.arange(inputs)
            order = places // (inputs if details["group_size"] == -1 else details["group_size"])
            codes, scales, zeros, meant = round_by_groups(weight, bits, order)
            tensors = {
                "qweight": words(codes, bits).T.contiguous(),
                "qzeros": words((zeros.T - int(shortfall)) % 2**bits, bits),
                "scales": scales.T.contiguous(),
                "g_idx": order.int(),
                "bias": torch.zeros(outputs, dtype=torch.float16),
            }
            yield name, tensors, meant


def by_fp8(matrices, details):
    """As DeepSeek and Mistral do, it leaves the vocabulary and the indexer's weights of its heads."""
    for name, weight in matrices.items():
        if not name.endswith(("embed_tokens", "lm_head", "weights_proj")):
            is_by_blocks = details["weight_block_size"] is not None
            yield name, *(fp8_blocks(weight, details.get("scale_fmt")) if is_by_blocks else fp8_whole(weight))


def fp8_whole(weight):
    """e4m3 values, and one bf16 scale for a matrix, or for each of a stack."""
    scales = (weight.abs().amax((-2, -1), keepdim=weight.ndim == 3) / 448).bfloat16()
    values = (weight / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": values, "weight_scale_inv": scales, "activation_scale": torch.full(weight.shape[:-2], 0.5)}
    return tensors, values.float() * scales.float()


QUANTIZERS = {
    "fp8": by_fp8,
    "compressed-tensors": by_compressed_tensors,
    "modelopt": by_modelopt,
    "awq": by_awq,
    "gptq": by_gptq,
}
