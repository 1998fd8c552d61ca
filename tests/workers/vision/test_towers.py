"""Towers, image processors and their checkpoints, against transformers."""

import io
import json
import random
import shutil
import subprocess
import sys

import pytest
import tiny_vision
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_vision import FAMILIES, picture

from latentserve.workers import inspection
from latentserve.workers.checkpoint.adapter import AdapterReader
from latentserve.workers.checkpoint.describe import describe
from latentserve.workers.checkpoint.inventory import Inventory
from latentserve.workers.checkpoint.load import open_weights, read_model_spec
from latentserve.workers.checkpoint.tower_files import find_vision
from latentserve.workers.models.multimodal import is_vision
from latentserve.workers.models.towers import ENCODER_CACHE_BYTES, TOWERS
from latentserve.workers.planning.capacity import host_need
from latentserve.workers.planning.footprint import Footprint
from latentserve.workers.planning.report import report
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.startup import AdapterError, Options, StartupError
from latentserve.workers.vision.loading import without_text_model
from latentserve.workers.vision.processors import image_processor
from latentserve.workers.vision.tower import load_tower

PICTURE = picture(50, 29)
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: tiny_vision.write(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


@pytest.fixture
def copy_of(folders, tmp_path):
    def copy(family):
        if family not in folders:
            pytest.skip(f"This transformers has no {family}.")
        return shutil.copytree(folders[family], tmp_path / family)

    return copy


def vision_of(folder, **options):
    return find_vision(folder, Options(str(folder), **options))


def tower_of(folder, dtype=torch.float32):
    return load_tower(folder, vision_of(folder), dtype, torch.device("cpu"), 1)


def rows_of(tower, data=PICTURE):
    return torch.cat([tower.encode(part) for part in tower.preprocess(data)])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / WEIGHTS)


def with_tower_apart(folder):
    tensors = load_file(folder / WEIGHTS)
    files = {name: "tower.safetensors" if is_vision(name) else "text.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / WEIGHTS).unlink()
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_gets_the_rows_of_transformers_under_either_set_of_names(folders, tmp_path, family, published):
    folder = folders[family] if published else tiny_vision.write(family, tmp_path, save_original_format=False)
    tower = tower_of(folder)
    for data in (PICTURE, picture(9, 70, seed=1), picture(9, 1)):
        torch.testing.assert_close(rows_of(tower, data), tiny_vision.rows(folder, data), atol=1e-4, rtol=0)
    facts = describe(folder, Options(str(folder)))
    assert facts.vision.token == tiny_vision.tokenizer(folder).convert_tokens_to_ids(facts.vision.placeholder)


def test_rows_in_bfloat16_are_near_those_in_float32(folders):
    rows, exact = rows_of(tower_of(folders["mistral3"], torch.bfloat16)), tiny_vision.rows(folders["mistral3"], PICTURE)
    assert rows.dtype == torch.bfloat16
    assert (rows - exact).norm() < 0.03 * exact.norm()


def test_each_tile_and_the_small_copy_are_parts_of_their_own(folders):
    parts = tower_of(folders["idefics3"]).preprocess(picture(48, 32))
    assert [part.rows for part in parts] == [4] * (3 * 2 + 1)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("idefics3", {"size": {"longest_edge": 41}}),
        ("idefics3", {"do_resize": False}),
        ("idefics3", {"do_image_splitting": False}),
    ],
)
def test_the_text_for_an_image_follows_from_its_size_as_in_transformers(copy_of, family, settings):
    folder, draw = copy_of(family), random.Random(0)
    edit(folder / "preprocessor_config.json", **settings)
    sizes = [(draw.randint(4, 130), draw.randint(4, 130)) for _ in range(12)]
    for size in [*sizes, (1, 1), (3, 3), (16, 16), (17, 3), (3, 64)]:
        assert inspection.image_text(vision_of(folder), *size) == tiny_vision.processed(folder, picture(*size))[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_extreme_shape_is_refused_by_its_size_or_else_encoded(folders, family):
    tower = tower_of(folders[family])
    for size in ((1, 1), (1, 700), (700, 1), (3000, 2)):
        try:
            text = inspection.image_text(tower.vision, *size)
        except ValueError:
            assert family.startswith("mistral") and max(size) > 1
        else:
            assert len(rows_of(tower, picture(*size))) == text.count(tower.vision.placeholder) > 0


def test_kimis_processor_is_that_of_transformers(copy_of):
    folder = copy_of("kimi_k25")
    settings = {"max_patches": 200, "size": {"max_height": 30, "max_width": 30}, "image_mean": [0.4, 0.5, 0.6]}
    edit(folder / "preprocessor_config.json", **settings)
    for size in ((50, 29), (200, 90), (9, 400), (1, 700), (57, 57), (61, 59), (121, 3)):
        (ours,) = image_processor(vision_of(folder)).parts(Image.open(io.BytesIO(picture(*size))))
        expected, text = tiny_vision.processed(folder, picture(*size))
        assert inspection.image_text(vision_of(folder), *size) == text
        assert ours["image_grid_thw"].tolist() == expected["image_grid_thw"].tolist()
        # The two libraries round a resized pixel differently, by up to two levels of 255.
        torch.testing.assert_close(torch.tensor(ours["pixel_values"]), expected["pixel_values"], atol=0.016, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_placing_each_images_rows_by_position_gives_the_logits_of_transformers_own_forward(folders, family):
    folder, files = folders[family], [PICTURE, picture(24, 48, 1)]
    pieces = ["Compare ", files[0], " with ", files[1], "."]
    tokens = torch.tensor([tiny_vision.prompt(folder, pieces)[0]])
    with torch.inference_mode():
        [expected] = tiny_vision.oracle(folder)(input_ids=tokens, **tiny_vision.processed(folder, *files)[0]).logits
    torch.testing.assert_close(tiny_vision.logits(folder, pieces), expected, atol=1e-4, rtol=0)


def test_moonshots_names_for_settings_are_read(folders, copy_of):
    folder = copy_of("kimi_k25")
    config = json.loads((folder / "config.json").read_text())
    del config["projection_hidden_size"]
    config["media_placeholder_token_id"] = token = config.pop("image_token_id")
    config["vision_config"] = {
        "_attn_implementation": "flash_attention_2", "vt_hidden_size": 32, "vt_intermediate_size": 48, "patch_size": 4,
        "vt_num_attention_heads": 2, "vt_num_hidden_layers": 2, "init_pos_emb_height": 6, "init_pos_emb_width": 6,
        "mm_hidden_size": 32,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"patch_size": 4, "merge_kernel_size": 2, "in_patch_limit": 100, "patch_limit_on_one_side": 20}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": settings}))
    tower = tower_of(folder)
    torch.testing.assert_close(rows_of(tower), tiny_vision.rows(folders["kimi_k25"], PICTURE), atol=1e-4, rtol=0)
    assert tower.vision.token == token
    # 400 patches shrink to 10 by 10, and 100 by 4 to 20 by 1, padded to 2.
    assert [len(rows_of(tower, picture(*size))) for size in ((80, 80), (400, 16))] == [25, 10]


def test_settings_are_read_from_inside_the_processors_file(folders, copy_of):
    folder = copy_of("mistral3")
    edit(folder / "processor_config.json", image_processor={"size": {"longest_edge": 16}})
    assert inspection.image_text(vision_of(folder), 64, 32) == "[IMG][IMG][IMG_END]"
    assert vision_of(folder).digest != vision_of(folders["mistral3"]).digest


def test_a_tower_in_fp8_is_dequantized(copy_of, tmp_path):
    plain = copy_of("mistral3")
    quantized, tensors = shutil.copytree(plain, tmp_path / "fp8"), load_file(plain / WEIGHTS)
    names = [name for name, each in tensors.items() if is_vision(name) and each.ndim == 2]
    codes = {name: (tensors[name] * 64).to(torch.float8_e4m3fn) for name in names}
    scales = {f"{name}_scale_inv": torch.tensor([[1 / 64]]) for name in names}
    rewrite(plain, lambda own: own | {name: codes[name].float() / 64 for name in names})
    rewrite(quantized, lambda own: own | codes | scales)
    with pytest.raises(StartupError, match="is F8_E4M3, and has no scales"):
        tower_of(quantized)
    edit(quantized / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    torch.testing.assert_close(rows_of(tower_of(quantized)), tiny_vision.rows(plain, PICTURE), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own, name: own.pop(name), "lacks the vision tower's .*post_layernorm.bias.*--language-model-only"),
        (lambda own, name: own.update({name: torch.zeros(5)}), r"post_layernorm.bias has the shape \[5\]; .* \[32\]"),
    ],
)
def test_a_faulty_tensor_is_named(copy_of, change, message):
    folder = copy_of("idefics3")
    tensors = load_file(folder / WEIGHTS)
    change(tensors, "model.vision_model.post_layernorm.bias")
    rewrite(folder, lambda _: tensors)
    with pytest.raises(StartupError, match=message):
        tower_of(folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda folder: (with_tower_apart(folder) / "tower.safetensors").unlink(), "lacks its vision tower's weights"),
        (
            lambda folder: rewrite(folder, lambda own: {name: own[name] for name in own if not is_vision(name)}),
            "lacks its vision tower's weights",
        ),
        (
            lambda folder: rewrite(folder, lambda own: own | {"vision_tower.a.weight_packed": torch.zeros(1)}),
            "fewer than 8 bits",
        ),
        (lambda folder: edit(folder / "config.json", model_type="bailing_moe_v3_vl"), "of bailing_moe_v3_vl is not"),
    ],
)
def test_a_checkpoint_without_a_usable_tower_is_a_text_model_that_says_why(copy_of, change, reason):
    folder = copy_of("mistral3")
    change(folder)
    facts = describe(folder, Options(str(folder)))
    assert facts.vision is None and reason in facts.no_vision
    assert read_model_spec(folder, Options(str(folder))).tower is None


def test_a_family_that_the_installed_transformers_lacks_is_a_text_model(copy_of, monkeypatch):
    folder = copy_of("mistral3")
    monkeypatch.setitem(TOWERS, "mistral99", TOWERS["mistral3"])
    edit(folder / "config.json", model_type="mistral99", text_config={"model_type": "mistral"})
    assert "transformers lacks the vision tower of mistral99" in vision_of(folder)


def test_the_tower_has_a_fingerprint_of_its_own_and_its_files_are_watched(copy_of):
    folder = with_tower_apart(copy_of("idefics3"))
    options = Options(str(folder))
    inventory = Inventory(options)
    assert inventory.complete(bool)
    text, tower = open_weights(folder, options).fingerprint(True, bool), tower_of(folder).fingerprint
    assert tower_of(folder).fingerprint == tower
    tensors = {name: each.clone() for name, each in load_file(folder / "tower.safetensors").items()}
    tensors["model.connector.modality_projection.proj.weight"][7, 7] += 1
    save_file(tensors, folder / "tower.safetensors")
    assert open_weights(folder, options).fingerprint(True, bool) == text
    assert tower_of(folder).fingerprint != tower
    assert inventory.is_outdated()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_of_a_full_tower_is_known_from_its_config(tmp_path, family):
    prefix, width = TOWERS[family].prefix, 1536
    config = getattr(transformers, f"{prefix}Config")().to_dict()
    config["text_config"]["hidden_size"] = width
    (tmp_path / "config.json").write_text(json.dumps(config))
    vision = vision_of(tmp_path / "config.json")
    with torch.device("meta"):
        built = getattr(transformers, f"{prefix}Config").from_dict(without_text_model(vision))
        parameters = getattr(transformers, f"{prefix}Model")(built).num_parameters()
    spec = TOWERS[family].spec(json.loads(vision.config), json.loads(vision.processor))
    assert spec.parameters == pytest.approx(parameters, rel=0.005)


def test_plan_counts_the_tower_on_rank_0_unless_only_the_language_model_is_served(folders):
    folder = folders["mistral3"]
    options, alone = Options(str(folder), device="cuda"), Options(str(folder), device="cuda", language_model_only=True)
    model, text = read_model_spec(folder, options), read_model_spec(folder, alone)
    assert "--language-model-only" in vision_of(folder, language_model_only=True)
    with_tower, without = report(model, options, 1e7, 1e9)[0], report(text, alone, 1e7, 1e9)[0]
    assert "vision tower" in with_tower and "vision tower" not in without
    own = Footprint.of(model, options, 0, 1)
    fewer = int(without["tokens that fit"].replace(",", "")) - int(with_tower["tokens that fit"].replace(",", ""))
    assert fewer == pytest.approx(own.tower_bytes / own.token_bytes, abs=1)
    assert own.tower_bytes > sum(each.nbytes for name, each in load_file(folder / WEIGHTS).items() if is_vision(name))
    stages = split_model(model, Options(pipeline_parallel=2), 2)
    holders = [bool(Footprint.of(stage, options, rank, 2).tower_bytes) for stage in stages for rank in (0, 1)]
    assert holders == [False, False, True, False]  # The group's rank 0 leads the last stage.


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_plan_counts_the_cache_of_encoded_rows_in_the_hosts_memory(folders, device):
    options = Options(str(folders["mistral3"]), device=device)
    own, other = (Footprint.of(read_model_spec(folders["mistral3"], options), options, rank, 2) for rank in (0, 1))
    assert (own.tower_bytes > ENCODER_CACHE_BYTES) == (device == "cpu")
    assert [host_need([own]), host_need([other])] == [ENCODER_CACHE_BYTES * (device == "cuda"), 0]


@pytest.mark.parametrize(
    ("takes_images", "b", "is_refused"), [(True, 1.0, True), (True, 0.0, False), (False, 1.0, False)]
)
def test_an_adapter_that_changes_a_served_tower_is_refused(tmp_path, takes_images, b, is_refused):
    text, tower = (f"base_model.model.model.{name}.q_proj" for name in ("text_model.layers.0", "vision_model.0"))
    factors = {f"{module}.lora_A.weight": torch.ones(2, 8) for module in (text, tower)}
    factors |= {f"{text}.lora_B.weight": torch.ones(8, 2), f"{tower}.lora_B.weight": torch.full((8, 2), b)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    reader = AdapterReader({"model.layers.0.q_proj.weight": (8, 8)}, (), 0, 16, takes_images)
    if is_refused:
        with pytest.raises(AdapterError, match=r"changes the vision tower.*--language-model-only"):
            reader.read(tmp_path)
    else:
        assert list(reader.read(tmp_path).deltas) == ["model.layers.0.q_proj.weight"]


def test_the_text_for_an_image_is_found_without_torch(folders):
    program = (
        "import sys, pathlib; from latentserve.workers import inspection as own\n"
        "from latentserve.workers.checkpoint.tower_files import find_vision\n"
        "texts = [own.image_text(find_vision(pathlib.Path(each), own.Options()), 50, 29) for each in sys.argv[1:]]\n"
        "assert all(texts) and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program, *folders.values()]).returncode == 0


@pytest.mark.slow
def test_a_rank_that_takes_no_images_imports_neither_transformers_nor_pillow(folders):
    program = (
        "import sys, torch.distributed as dist; from latentserve.workers.rank import Options, Rank, RankContext\n"
        "options = Options(sys.argv[1], device='cpu', cache_tokens=256, language_model_only=True)\n"
        "Rank.load(RankContext(dist.HashStore()), options)\n"
        "assert not {'transformers', 'PIL'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program, folders["idefics3"]]).returncode == 0
