"""Finding a model's files, reading their metadata, and refusing what is wrong with them."""

import array
import contextlib
import copy
import random
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from tiny_gguf import Draft

from latentserve.workers.checkpoint.gguf.contents import read_contents
from latentserve.workers.checkpoint.gguf.files import choose
from latentserve.workers.checkpoint.gguf.header import Header, parse_header
from latentserve.workers.checkpoint.gguf.manifest import Manifest
from latentserve.workers.checkpoint.gguf.vocabulary import Vocabulary, sampling_defaults
from latentserve.workers.checkpoint.load import read_model_spec
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.inspection import prepare
from latentserve.workers.models.gguf.metadata import Metadata
from latentserve.workers.models.registry import gguf_config
from latentserve.workers.protocol.startup import Options, StartupError

pytestmark = pytest.mark.usefixtures("own_cache")
VECTOR = np.ones(256, np.float32), Type.F32


@pytest.fixture(scope="module")
def original():
    return Draft("v3", ["Q4_K", "Q8_0"])


@pytest.fixture
def draft(original):
    own = copy.copy(original)
    own.keys = dict(original.keys)
    own.tensors = dict(original.tensors)
    return own


def architecture(path):
    return read_model_spec(locate(Options(str(path))), Options())


def refusal(path):
    with pytest.raises(StartupError) as caught:
        prepare(Options(str(path)), weights=True)
    assert str(caught.value).isprintable()
    return str(caught.value)


def test_a_model_is_found_by_any_part_by_its_folder_or_by_its_first_bytes(draft, tmp_path):
    whole = draft.write(tmp_path / "blob")
    (folder := tmp_path / "split").mkdir()
    draft.write(folder / "model.gguf", 9, small_first_shard=True)
    last = max(folder.iterdir())
    for name in ("mmproj-F16.gguf", "imatrix.gguf", "mtp-model-Q8_0.gguf", "._other.gguf", "config.json"):
        (folder / name).touch()
    for path in (whole, last, folder, tmp_path):
        assert architecture(path).experts == 8
    draft.write(folder / "other.GGUF")
    assert "model-00001-of-00005.gguf, other.GGUF" in refusal(folder)


def test_a_path_may_be_relative_or_lead_through_links(draft, tmp_path, monkeypatch):
    """As in the hub's cache, whose blobs have no names."""
    (folder := tmp_path / "my models").mkdir()
    draft.write(folder / "model.gguf", 12)
    for number, part in enumerate(sorted(folder.iterdir())):
        part.with_suffix(".GGUF").symlink_to(part.rename(tmp_path / f"blob{number}"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ("my models", "~/my models/model-00002-of-00003.GGUF", "my models/model-00001-of-00003.GGUF"):
        assert prepare(Options(path), weights=True).commit is None
        assert architecture(path).experts == 8


@pytest.mark.parametrize("suffixes", [(".part1of2", ".part2of2"), ("-split-a", "-split-b")])
def test_the_pieces_of_a_file_that_was_cut_at_any_byte_are_to_be_joined(tmp_path, suffixes):
    names = [f"model.Q6_K.gguf{suffix}" for suffix in suffixes]
    (tmp_path / names[0]).write_bytes(b"GGUF")
    (tmp_path / names[1]).write_bytes(b"rest")
    for name in [*names, ""]:
        assert "'model.Q6_K.gguf' only in pieces; join" in refusal(tmp_path / name)
    with pytest.raises(StartupError, match="only in pieces"):
        choose("owner/model", [*names, "model.Q2_K.gguf"], "q6_k")


def test_the_quantization_has_the_name_that_the_file_gives_it(draft, tmp_path):
    draft.keys["general.file_type"] = int(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    assert architecture(draft.write(tmp_path / "model.gguf")).quantization.name == "Q4_K_M"
    assert architecture(Draft("qwen2", ["Q5_0"]).write(tmp_path / "unnamed.gguf")).quantization.name == "Q5_0"
    assert architecture(Draft("qwen2", ["F16"]).write(tmp_path / "plain.gguf")).quantization is None


def test_mtp_layers_are_skipped(draft, tmp_path):
    draft.keys |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    draft.tensors["blk.2.nextn.enorm.weight"] = VECTOR
    assert len(architecture(draft.write(tmp_path / "model.gguf")).layers) == 2


@pytest.mark.parametrize(("context", "layers"), [(202752, range(8)), (1048576, [0, 1, 2, 6])], ids=["5.1", "5.2"])
def test_an_older_file_of_glm_5_has_the_published_indexers(tmp_path, context, layers):
    draft = Draft("glm5", ["F16"], num_hidden_layers=8, indexer_types=["full"] * 8, n_routed_experts=4)
    del draft.keys["glm-dsa.attention.indexer.types"]
    draft.keys["glm-dsa.context_length"] = context
    model = architecture(draft.write(tmp_path / "model.gguf"))
    assert [index for index, layer in enumerate(model.layers) if layer.mixer.has_indexer] == list(layers)


def test_an_older_file_routes_as_the_published_model_does(draft, tmp_path):
    for key in ("expert_group_count", "expert_group_used_count", "expert_gating_func"):
        del draft.keys[f"deepseek2.{key}"]
    draft.tensors |= {f"blk.{layer}.ffn_norm.weight": VECTOR for layer in range(61)}
    draft.keys |= {"deepseek2.block_count": 61, "deepseek2.expert_count": 256}
    config = gguf_config(read_contents(draft.write(tmp_path / "model.gguf")))
    assert (config["model_type"], config["n_group"], config["topk_group"]) == ("deepseek_v3", 8, 4)  # As R1's.


@pytest.mark.parametrize(("experts", "factor", "beta_fast"), [(384, 32.0, 1), (384, 64.0, 1), (256, 40.0, 32)])
def test_an_older_file_has_the_published_yarn(draft, tmp_path, experts, factor, beta_fast):
    """Of Kimi K2, K2-0905 and R1."""
    del draft.keys["deepseek2.rope.scaling.yarn_beta_fast"]
    draft.keys |= {"deepseek2.expert_count": experts, "deepseek2.rope.scaling.factor": factor}
    assert gguf_config(read_contents(draft.write(tmp_path / "model.gguf")))["rope_parameters"]["beta_fast"] == beta_fast


def test_the_heads_need_not_divide_the_hidden_size(tmp_path):
    """GLM-4.7-Flash has 20 for 2,048."""
    draft = Draft("v3", ["Q8_0"], num_attention_heads=5, num_key_value_heads=5)
    assert architecture(draft.write(tmp_path / "model.gguf")).mixers[0].heads == 5


def test_the_ingress_reads_a_file_without_torch(draft, tmp_path):
    script = (
        "import sys; from latentserve.workers import inspection as i;"
        "options = i.Options(sys.argv[1]); i.prepare(options, True); i.plan(options, *[1e9] * 4);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, draft.write(tmp_path / "model.gguf")], check=True)


def with_type(data, number):
    place = data.index(b"output_norm.weight") + len("output_norm.weight") + 12
    return data[:place] + struct.pack("<I", number) + data[place + 4 :]


BAD_BYTES = {
    "cut short or damaged (it has": lambda data: data[:-100],
    "cut short or damaged (its header": lambda data: b"",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "not a GGUF file": lambda data: b"<!DOCTYPE html>",
    "GGUF version 1": lambda data: data[:4] + struct.pack("<I", 1) + data[8:],
    "no room for the 1,099,511,627,776 tensors": lambda data: data[:8] + struct.pack("<Q", 1 << 40) + data[16:],
    "the unknown type 139": lambda data: with_type(data, 139),
    "the type I32": lambda data: with_type(data, Type.I32),
}
BAD_DRAFTS = {
    "lacks the tensor blk.1.ffn_up_exps.weight": lambda draft: draft.tensors.pop("blk.1.ffn_up_exps.weight"),
    r"holds the tensor 'blk.0.\x1b[2J'": lambda draft: draft.tensors.update({"blk.0.\x1b[2J": VECTOR}),
    "shape [256], but the metadata implies [96]": lambda d: d.tensors.update({"blk.0.attn_q_a_norm.weight": VECTOR}),
    "lacks the key deepseek2.block_count": lambda draft: draft.keys.pop("deepseek2.block_count"),
    "'deepseek2.expert_count' to 'many'": lambda draft: draft.keys.update({"deepseek2.expert_count": "many"}),
    "architecture 'gemma3'": lambda draft: setattr(draft, "architecture", "gemma3"),
    "is a LoRA adapter": lambda draft: draft.keys.update({"general.type": "adapter"}),
    "'tokenizer.ggml.pre' to 'viking'": lambda draft: draft.keys.update({"tokenizer.ggml.pre": "viking"}),
    "'tokenizer.ggml.model' to 'bert'": lambda draft: draft.keys.update({"tokenizer.ggml.model": "bert"}),
}


@pytest.mark.parametrize("message", [*BAD_BYTES, *BAD_DRAFTS])
def test_a_bad_file_is_refused_by_name(draft, tmp_path, message):
    BAD_DRAFTS.get(message, bool)(draft)
    path = draft.write(tmp_path / "model.gguf")
    path.write_bytes(BAD_BYTES.get(message, bytes)(path.read_bytes()))
    assert message in refusal(path)
    assert str(path) in refusal(path)


def test_a_big_endian_file_is_refused(draft, tmp_path):
    assert "big-endian" in refusal(draft.write(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))


def test_a_missing_or_renamed_part_is_refused(draft, tmp_path):
    first = draft.write(tmp_path / "model.gguf", 12)
    renamed = (tmp_path / "model-00002-of-00003.gguf").rename(tmp_path / "model.gguf")
    assert "model-00002-of-00003.gguf is missing" in refusal(first)
    assert "is part 2 of 3" in refusal(renamed)
    assert "There is no file" in refusal(tmp_path / "absent.gguf")


def outcome(read):
    """Whether all that reads a header accepts it. Any error but a one-line StartupError fails the test."""
    try:
        header = read()
        model = Manifest(header).model
        model.mixers[0].rotary.table(2)
        vocabulary = Vocabulary(header.metadata, model.vocabulary.size)
        vocabulary.folder()
        vocabulary.end_tokens()
        sampling_defaults(header.metadata)
    except StartupError as error:
        assert str(error).isprintable() and len(str(error)) < 1000
        return False
    return True


def test_fuzzed_bytes_are_read_or_refused(draft, tmp_path):
    path = draft.write(tmp_path / "model.gguf")
    data = path.read_bytes()
    length = int(gguf.GGUFReader(path).data_offset)
    chance = random.Random(0)

    def damaged():
        head = bytearray(data[:length])
        for _ in range(chance.randint(1, 2)):
            place = chance.randrange(length)
            patch = chance.choice([chance.randbytes(1), b"\0", b"\1", b"\xff" * 4, b"\xff" * 8, b"\0" * 8])
            head[place : place + len(patch)] = patch
        size = chance.randrange(2 * length) if chance.random() < 0.1 else len(data)

        def read(start, count):
            assert start + count <= size
            return bytes(head[start : start + count]).ljust(count, b"\0")

        return parse_header("model.gguf", size, read)

    assert {outcome(damaged) for _ in range(600)} == {True, False}


STRANGE = [0, 1, 2, 3, -1, 7, 255, 1 << 24, 1 << 63, 0.5, 1e30, float("nan"), "", "llama", "yarn", "a\nb"]
STRANGE += [[], ["a"], ["a b c"], array.array("f", [float("nan")] * 260), array.array("i", [3] * 260)]
OPTIONAL = ["general.file_type", "general.sampling.temp", "general.sampling.top_k", "tokenizer.chat_template.x"]
OPTIONAL += [f"tokenizer.ggml.{key}" for key in ("scores", "eot_token_id", "add_bos_token")]
OF_MODEL = ["nextn_predict_layers", "attention.sliding_window", "rope.scale_linear", "rope.scaling.factor"]


@pytest.mark.parametrize("name", ["v3", "llama"])
def test_fuzzed_metadata_is_read_or_refused(name, tmp_path):
    draft = Draft(name, ["Q8_0"])
    header = read_contents(draft.write(tmp_path / "model.gguf"))
    keys = [*header.metadata.values, *OPTIONAL, *(f"{draft.architecture}.{key}" for key in OF_MODEL)]
    chance = random.Random(0)

    def changed():
        values = header.metadata.values | {"tokenizer.ggml.model": "llama" if name == "llama" else "gpt2"}
        values |= {key: chance.choice(STRANGE) for key in chance.sample(keys, chance.randint(1, 2))}
        with contextlib.suppress(KeyError):
            del values[chance.choice([*keys, *[None] * 200])]
        return Header(Metadata("model.gguf", values), header.tensors, header.rotary_factors)

    assert {outcome(changed) for _ in range(500)} == {True, False}
