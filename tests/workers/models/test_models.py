"""Published models from their configs, and what surrounds a checkpoint's weights."""

import base64
import collections
import itertools
import json
import shutil
import subprocess

import pytest
import shapes
import tiny
from engines import generate, open_rank
from published import wrapped
from servers import COMMAND
from shapes import weights_of

from latentserve.cluster.settings.sources import gather
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.checkpoint.vocabulary import tokenizer_folder
from latentserve.workers.inspection import prepare
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.planning.capacity import GIB, check_fit
from latentserve.workers.planning.report import report
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options, StartupError

R1 = shapes.V3 | shapes.FP8
ON_EVERY_RANK = ("norm", "q_a_proj", "kv_a_proj", "mlp.gate.")
TOKENIZER_CODE = """
from transformers import PreTrainedTokenizer
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode

from .tool_declaration import declare

class Own(PreTrainedTokenizer):
    pat_str = r" ?\\p{L}+|[\\s\\S]"
    special_tokens = {"[BOS]": 258, "[EOS]": 259}
    vocab_size = 260

    def get_vocab(self):
        return dict(self.special_tokens)
"""


@pytest.mark.parametrize(
    ("config", "total", "active", "places"),
    [(R1, 671, 37, 0), (shapes.V2, 236, 21, 0), (shapes.V2_LITE, 15.7, 2.4, 1)],
)
def test_the_plan_gives_the_published_parameter_counts(config, total, active, places):
    rows, _ = report(declared_model(config), Options(), 80 * GIB, 1e12)
    found = [float(rows[f"{kind} parameters"].removesuffix("B")) for kind in ("total", "active")]
    assert found == pytest.approx([total, active], abs=0.51 * 10**-places)


def test_the_plan_command_says_what_fits_and_what_would(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(R1))
    result = subprocess.run(
        [COMMAND, "plan", tmp_path, "-tp", "8", "--gpu-memory", "80"], capture_output=True, text=True
    )
    assert "70,272" in result.stdout and result.returncode == 1
    assert "--tensor-parallel 16 would fit" in result.stderr
    assert report(declared_model(R1), Options(tensor_parallel=16), 80 * GIB, 1e12)[1] is None
    with pytest.raises(StartupError, match="--tensor-parallel 8 would fit"):
        check_fit(declared_model(R1), Options(), 0, 2, 140 * GIB)


@pytest.mark.parametrize("size", [8, 16, 32])
def test_r1s_shards_cover_each_weight_once_and_fall_on_blocks(size):
    model, cuts = declared_model(R1), collections.defaultdict(list)
    for shard in (model.shard(rank, size) for rank in range(size)):
        weights = [*model.outer_weights(shard), *model.layer_weights(0, shard), *model.layer_weights(3, shard)]
        for name, part in by_name(weights).items():
            cuts[name].append(part)
    assert len(cuts) > 3 * 256
    for name, parts in cuts.items():
        if any(word in name for word in ON_EVERY_RANK):
            assert [(part.rows, part.columns) for part in parts] == [(None, None)] * size
            continue
        ranges = [part.rows if part.columns is None else part.columns for part in parts]
        assert list(itertools.chain(*ranges)) == list(range(parts[0].shape[parts[0].columns is not None])), name
        assert "_proj" not in name or all(each.start % 128 == 0 for each in ranges), name


def test_fp8_of_width_384_splits_into_256_and_128_and_stays_8_bit(checkpoint):
    model = Checkpoint(checkpoint("v3-fp8")).model
    assert {len(weights_of(model, rank, 2)["model.layers.0.mlp.up_proj.weight"].rows) for rank in (0, 1)} == {256, 128}
    layers = open_rank(checkpoint("v3-fp8")).runner.decoder.layers
    held = [*layers[0].mlp.matrices, *layers[1].mlp.matrices, *layers[1].mixer.out.matrices]
    held += layers[1].mixer.down.matrices
    assert {matrices.data.itemsize for matrices in held} == {1}


def test_a_sliding_window_lets_a_reply_outgrow_the_cache(checkpoint):
    engine = open_rank(checkpoint("mistral"), cache_tokens=112, max_num_batched_tokens=32).engine
    prompt = list(range(200))
    found = generate(engine, [Submit(Key("a", 0, 0), prompt, Sampling(0, 40, temperature=0))])
    assert found == [tiny.greedy(tiny.oracle(checkpoint("mistral")), prompt, 40)]
    assert engine.scheduler.load().cache_tokens_in_use == 0


def test_the_original_smollm2_is_served_from_the_hub_on_the_tuned_kernels():
    rank, prompt = open_rank(DEMO_ORIGINAL, revision="main", cache_tokens=64), [504, 3575, 282, 4649, 314]
    found = generate(rank.engine, [Submit(Key("a", 0, 0), prompt, Sampling(0, 8, temperature=0))])
    assert (rank.facts.kernels, found) == ("cpu", [tiny.greedy(tiny.oracle(DEMO_ORIGINAL), prompt, 8)])


def test_yarn_added_to_a_config_extends_its_context():
    yarn = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}
    assert declared_model(shapes.QWEN3 | yarn).context == 131072


def test_float16_is_refused():
    with pytest.raises(StartupError, match="--dtype cannot be 'float16'"):
        gather({"dtype": "float16"})


def test_spaces_survive_a_config_that_names_a_llama_tokenizer(checkpoint, tmp_path):
    shutil.copy(checkpoint("v3") / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast", "legacy": true}')
    assert (tokenizer := Tokenizer(tmp_path)).decode(tokenizer.encode(" two  words ")) == " two  words "


def as_in_the_hubs_cache(folder):
    """Each file becomes a link to a blob that has another name."""
    files = list(folder.iterdir())
    (folder / "blobs").mkdir()
    for number, path in enumerate(files):
        path.symlink_to(path.rename(folder / "blobs" / str(number)))


def write_tiktoken_model(folder, *merged):
    pieces = [*(bytes([byte]) for byte in range(256)), *merged]
    lines = [f"{base64.b64encode(piece).decode()} {number}\n" for number, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_text("".join(lines))


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["K2", "K2.5"])
def test_a_tokenizer_that_is_code_runs_only_when_trusted(checkpoint, tmp_path, is_wrapped):
    model = json.loads((checkpoint("kimi") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(wrapped(model, "kimi_k25") if is_wrapped else model))
    (tmp_path / "tool_declaration.py").write_text("declare = repr")
    write_tiktoken_model(tmp_path, b"ab", b" ab")
    (tmp_path / "tokenization_own.py").write_text(TOKENIZER_CODE)
    config = {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    as_in_the_hubs_cache(tmp_path)
    with pytest.raises(StartupError, match="--trust-remote-code"):
        prepare(Options(str(tmp_path)), weights=False)
    facts = prepare(Options(str(tmp_path), trust_remote_code=True), weights=False)
    assert Tokenizer(tmp_path / facts.folder).encode("ab abc[EOS]") == [256, 257, 99, 259]


def test_a_tiktoken_model_that_is_replaced_in_its_folder_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    config = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    for merged in (b"ab", b"cd"):
        write_tiktoken_model(tmp_path, merged)
        assert Tokenizer(tokenizer_folder(tmp_path, trusted=False)).encode(merged.decode()) == [256]
