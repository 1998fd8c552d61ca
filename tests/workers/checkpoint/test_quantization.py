"""`--quantization`, one source at a time."""

import gguf
import pytest
import shapes
import tiny
import torch
from shapes import weights_of

from latentserve.kernels.quantized import dequantize, format_of
from latentserve.workers.checkpoint import quantizer as rounded
from latentserve.workers.checkpoint.load import open_weights
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.checkpoint.quantization import FORMATS, quantized_model
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.protocol.startup import Options, StartupError


@pytest.fixture(scope="module")
def plain(checkpoint):
    return Checkpoint(checkpoint("v3-fp8") / "plain")


def round_all(source, flag):
    return rounded.QuantizingSource(source, quantized_model(source.model, Options(quantization=flag)))


@pytest.mark.parametrize(
    ("flag", "peer", "ratio"), [("int4", "Q4_1", 0.97), ("int8", "Q8_0", 1.0), ("fp8", "Q5_0", 0.65)]
)
def test_rounding_loses_less_than_a_gguf_type_does(flag, peer, ratio):
    """Q4_1 has half a bit more than int4."""
    torch.manual_seed(0)
    values = torch.randn(64, 800) * torch.logspace(-2, 0, 64)[:, None]
    kind = gguf.GGMLQuantizationType[peer]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))
    ours = rounded.quantize_rows(values, FORMATS[flag][0]).dequantize()
    assert (ours - values).norm() <= ratio * (theirs - values).norm()


@pytest.mark.parametrize("flag", FORMATS)
def test_zeros_constants_and_lone_values_survive(flag):
    values = torch.zeros(5, 300)
    values[1] = 0.75
    values[2] = -0.75
    values[3, 299] = 100
    values[4] = 1e-38
    torch.testing.assert_close(
        rounded.quantize_rows(values, FORMATS[flag][0]).dequantize(), values, rtol=2e-3, atol=1e-6
    )


@pytest.mark.parametrize("flag", FORMATS)
def test_every_ranks_part_is_cut_from_the_same_rounded_model(plain, flag):
    source = round_all(plain, flag)
    model = quantized_model(plain.model, Options(quantization=flag))
    for size in (2, 3):
        for name, part in weights_of(model, 1, size).items():
            if len(part.shape) == 2 and not name.startswith("model.layers.2"):
                format = model.format_of(part)
                found = source.read(name, part.rows, part.columns)
                assert format_of(found) == (format and format.from_column(part.columns.start if part.columns else 0))
                whole = dequantize(source.read(name))
                assert torch.equal(
                    dequantize(found), whole[part.rows or slice(None)][:, part.columns or slice(None)]
                ), name


def test_a_matrix_is_read_a_few_rows_at_a_time(plain, monkeypatch):
    name = "model.layers.0.mlp.down_proj.weight"
    expected = round_all(plain, "int4").read(name).dequantize()
    sizes = []
    read = plain.read
    monkeypatch.setattr(rounded, "READ_WEIGHTS", 3000)
    monkeypatch.setattr(rounded, "QUANTIZED_WEIGHTS", 1000)
    monkeypatch.setattr(plain, "read", lambda *cut: sizes.append(read(*cut).numel()) or read(*cut))
    assert torch.equal(round_all(plain, "int4").read(name).dequantize(), expected)
    assert max(sizes) <= 3000 and sum(sizes) == expected.numel()


def test_each_rounding_has_a_fingerprint_of_its_own(plain):
    sources = (open_weights(plain.manifest.folder, Options(quantization=flag)) for flag in (None, *FORMATS))
    found = {source.fingerprint(False, print) for source in sources}
    assert len(found) == 4 and plain.fingerprint(False, print) in found


def test_a_quantized_checkpoint_takes_only_the_flag_that_names_it(checkpoint):
    assert isinstance(open_weights(checkpoint("v3-fp8"), Options(quantization="fp8")), Checkpoint)
    awq = declared_model(shapes.V3 | {"quantization_config": tiny.AWQ})
    assert quantized_model(awq, Options(quantization="int4")) is awq
    with pytest.raises(StartupError, match=r"--quantization int8 .* in AWQ int4 already"):
        quantized_model(awq, Options(quantization="int8"))
