"""One matrix in each encoding, against the package that defines it."""

import random
from dataclasses import replace

import pytest
import shapes
import torch
from quantizers import QUANTIZERS, awq_words, compressed, group, words

from latentserve.kernels.quantized import dequantize, format_of
from latentserve.workers.checkpoint.manifest import Header
from latentserve.workers.checkpoint.mapped import DTYPES
from latentserve.workers.checkpoint.schemes.methods import declared_scheme
from latentserve.workers.checkpoint.schemes.readers import StoredMatrix
from latentserve.workers.checkpoint.validation import mismatch
from latentserve.workers.protocol.startup import StartupError

OUTPUTS, INPUTS = 136, 384
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def linear(format, **weights):
    return compressed(group(["Linear"], f"{format}-quantized", **weights))


def gptq(**details):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128} | details


FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
# A config, and the most bits that a weight is held in. None where it is dequantized.
CASES = {
    "packed int4": (linear("pack", num_bits=4, group_size=32), 4.5),
    "packed int4, zeros": (linear("pack", num_bits=4, group_size=128, symmetric=False), 4.25),
    "packed int4, groups of 96": (linear("pack", num_bits=4, group_size=96), 4.5),
    "packed int4, groups of 16": (linear("pack", num_bits=4, group_size=16, symmetric=False), None),
    "packed int4, channels, zeros": (linear("pack", num_bits=4, strategy="channel", symmetric=False), 4.2),
    "packed int4, tensor, zeros": (linear("pack", num_bits=4, strategy="tensor", symmetric=False), 4.2),
    "packed int3, zeros": (linear("pack", num_bits=3, group_size=64, symmetric=False), 3.5),
    "packed int6": (linear("pack", num_bits=6, group_size=64), 6.25),
    "packed int8, channels": (linear("pack", num_bits=8, strategy="channel"), 8.1),
    "int8, tensor": (linear("int", num_bits=8, strategy="tensor"), 8.1),
    "int8, channels, zeros": (linear("int", num_bits=8, strategy="channel", symmetric=False), 8.2),
    "int4 in bytes": (linear("int", num_bits=4, group_size=128), 4.125),
    "fp8, blocks": (linear("float", type="float", strategy="block", block_structure=[128, 128]), 8.25),
    "fp8, small blocks": (linear("float", type="float", strategy="block", block_structure=[64, 64]), None),
    "fp8, channels": (linear("float", type="float", strategy="channel"), 8.25),
    "fp8, tensor": (linear("float", type="float", strategy="tensor"), 8.25),
    "nvfp4": (linear("nvfp4-pack", **FP4, group_size=16), 4.9),
    "mxfp4": (linear("mxfp4-pack", num_bits=4, type="float", group_size=32, scale_dtype="torch.uint8"), 4.5),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": []}, 4.9),
    "awq": ({"quant_method": "awq", "group_size": 128, "version": "GEMM"}, 4.25),
    **{f"gptq int{bits}": (gptq(bits=bits), bits + 0.25) for bits in (2, 3, 4, 8)},
    "gptq v2": (gptq(checkpoint_format="gptq_v2"), 4.25),
    "gptq, whole rows": (gptq(group_size=-1, desc_act=True), 4.2),
    "gptq, reordered": (gptq(desc_act=True), 4.3),
}
# What AutoGPTQ 0.7.1 packs `COUNTING` into, as one output's codes and as 32 outputs' zero points.
COUNTING = torch.arange(32) * 5 + torch.arange(32) // 8
EIGHT_BITS = "0F0A0500 231E1914 38332E29 4C47423D 615C5752 75706B66 8A85807B 9E99948F"
GPTQ_WORDS = {
    2: ("3939E4E4 93934E4E", "61868618 86181861"),
    3: ("F178CEA8 E33A9D50 C67543A1", "A60A62E8 4C5DC5D0 98BA14A1"),
    4: ("3E94FA50 C72D83E9 50B61C72 E94FA50B", "50A50A50 1B61B61B C72C72C7 83D83D83"),
    8: (EIGHT_BITS, EIGHT_BITS),
}


def matrix(details, tensors, outputs=OUTPUTS, inputs=INPUTS):
    """After the manifest's checks."""
    [encoding] = declared_scheme({"quantization_config": details, "dtype": "bfloat16"}).encodings
    expected = encoding.tensors(outputs, inputs)
    for name, stored in expected.items():
        if name in tensors or not stored.optional:
            assert not mismatch(Header(None, name, tensors[name].shape, DTYPE_NAMES[tensors[name].dtype]), stored, "")
    extras = frozenset(name for name, stored in expected.items() if stored.optional and name in tensors)
    return StoredMatrix("a_proj", encoding, tensors.__getitem__, extras)


def quantize(details):
    if details["quant_method"] in ("compressed-tensors", "modelopt"):
        pytest.importorskip("compressed_tensors")
    torch.manual_seed(0)
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    [(_, tensors, meant)] = QUANTIZERS[details["quant_method"]]({"a_proj": weight}, details)
    return tensors, meant


def whole(details, tensors, outputs=OUTPUTS, inputs=INPUTS):
    return dequantize(matrix(details, tensors, outputs, inputs).read(range(outputs), range(inputs)))


def literal(text):
    return torch.tensor([[int(word, 16) for word in text.split()]]).int()


@pytest.mark.parametrize("case", CASES)
def test_any_slice_has_the_values_that_were_stored_in_the_format_that_is_planned(case):
    details, bits = CASES[case]
    tensors, meant = quantize(details)
    stored = matrix(details, tensors)
    format = stored.encoding.format
    assert format.row_bytes(INPUTS) * 8 / INPUTS <= bits if bits else format is None
    draw = random.Random(0)
    for start in (0, 0, 20, 32, 96, 128, 256, 300):
        rows = range(*sorted(draw.sample(range(OUTPUTS + 1), 2)))
        columns = range(start, draw.choice([INPUTS, draw.randrange(start + 1, INPUTS)]))
        found = stored.read(rows, columns)
        is_padded = format and format.reordered and len(columns) < INPUTS
        assert format_of(found) == (replace(format, block=32) if is_padded else format and format.from_column(start))
        # Where the file's scale divides, a reciprocal stands for it.
        tolerance = 3e-7 if format and format.table else 0
        torch.testing.assert_close(dequantize(found), meant[rows][:, columns], rtol=tolerance, atol=0)
    assert stored.read(range(0), range(INPUTS)).shape == (0, INPUTS)  # A rank may have none of the vocabulary.


@pytest.mark.parametrize("bits", GPTQ_WORDS)
def test_words_that_autogptq_packed_are_read_as_it_meant(bits):
    codes = COUNTING % 2**bits
    zeros = COUNTING % (2**bits - 1) + 1
    qweight, qzeros = map(literal, GPTQ_WORDS[bits])
    tensors = {"qweight": qweight.T.repeat(1, 32), "qzeros": qzeros, "scales": torch.ones(1, 32)}
    assert torch.equal(whole(gptq(bits=bits), tensors, 32, 32), (codes - zeros[:, None]).float())
    assert torch.equal(words(codes[None], bits), qweight)


def test_words_that_autoawq_packed_are_read_as_it_meant():
    codes = torch.arange(16)[:, None].repeat(1, 32)
    zeros = codes * 3 % 16
    qweight = literal("75316420 FDB9ECA8").repeat(32, 1)
    tensors = {"qweight": qweight, "qzeros": literal("5F932C60 D71BA4E8"), "scales": torch.ones(1, 16)}
    assert torch.equal(whole({"quant_method": "awq"}, tensors, 16, 32), (codes - zeros).float())
    assert torch.equal(awq_words(codes), qweight)


def test_bytes_that_modelopt_packed_are_read_as_it_meant():
    levels = torch.tensor([[0, 0.5, 1, 1.5, 2, 3, 4, 6, -6, -4, -3, -2, -1.5, -1, -0.5, 0]])
    tensors = {
        "weight": torch.tensor([list(bytes.fromhex("10325476efcdab09" * 2))], dtype=torch.uint8),
        "weight_scale": torch.tensor([[126, 94]], dtype=torch.uint8).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.25),
    }
    assert torch.equal(whole({"quant_algo": "NVFP4"}, tensors, 1, 32), torch.cat([112 * levels, 7 * levels], dim=1))


def test_fp8_scales_may_be_stored_as_powers_of_two():
    details = shapes.FP8["quantization_config"]
    tensors, _ = quantize(details)
    tensors["weight_scale_inv"] = torch.full((2, 3), 125, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    assert torch.equal(whole(details, tensors), tensors["weight"].float() / 4)


def test_awq_means_what_the_converter_of_compressed_tensors_makes_of_it():
    converters = pytest.importorskip("compressed_tensors.entrypoints.convert.converters")
    details, _ = CASES["awq"]
    tensors, meant = quantize(details)
    converted = converters.AutoAWQConverter().process({f"a.{name}": tensor for name, tensor in tensors.items()})
    converted = {name.removeprefix("a."): tensor for name, tensor in converted.items()}
    details = linear("pack", num_bits=4, group_size=128, symmetric=False, scale_dtype="torch.float16")
    assert torch.equal(whole(details, converted), meant)


def test_columns_that_compressed_tensors_reordered_keep_their_groups():
    tensors, meant = quantize(linear("int", num_bits=4, group_size=32))
    shuffle = torch.randperm(INPUTS)
    tensors |= {"weight": tensors["weight"][:, shuffle], "weight_g_idx": (shuffle // 32).int()}
    assert torch.equal(whole(linear("int", num_bits=4, group_size=32, actorder="group"), tensors), meant[:, shuffle])


@pytest.mark.parametrize(
    ("case", "name", "value", "message"),
    [
        ("gptq int4", "bias", 1, "a_proj.bias is not zero"),
        ("gptq int4", "g_idx", 1, "a_proj.g_idx reorders the columns; declare desc_act"),
        ("gptq, reordered", "g_idx", 3, "a_proj.g_idx names a group that has no scale"),
        ("modelopt", "weight_scale", -1, "a_proj.weight_scale has a scale that is negative"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(case, name, value, message):
    details, _ = CASES[case]
    tensors, _ = quantize(details)
    tensors[name][0] = value
    with pytest.raises(StartupError, match=message):
        whole(details, tensors)


@pytest.mark.parametrize(
    "details, name, stored, meant",
    [
        ({"quant_algo": "NVFP4"}, "input_scale", 0.25, 0.25),
        ({"quant_algo": "NVFP4"}, "input_scale", float("nan"), 0),
        ({"quant_algo": "W4A16_NVFP4"}, "input_scale", 0.25, 0),
        (CASES["nvfp4"][0], "input_global_scale", 4.0, 0.25),
        (CASES["nvfp4"][0], "input_global_scale", 0.0, 0),
    ],
)
def test_an_input_scale_is_kept_if_the_activations_were_calibrated(details, name, stored, meant):
    tensors = dict.fromkeys(["weight", "weight_packed"], torch.zeros(2, 32, dtype=torch.uint8))
    tensors |= dict.fromkeys(["weight_scale_2", "weight_global_scale"], torch.ones(1))
    tensors |= {"weight_scale": torch.ones(2, 4).to(torch.float8_e4m3fn), name: torch.tensor([stored])}
    assert matrix(details, tensors, 2, 64).read(range(2), range(32, 64))[:1].input_scale == meant
