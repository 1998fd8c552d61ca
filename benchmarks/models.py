"""The checkpoints that the benchmarks run, made once and kept in the cache folder."""

from pathlib import Path
from typing import Any

import flash_gguf
import torch
import transformers
from published import publish, publish_as_moonshot
from shapes import FP8, V2_LITE

from latentserve.kernels.folders import cache_folder
from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL


def lite4() -> Path:
    """Four layers as wide as DeepSeek-V2-Lite's, with random weights and the demo's vocabulary: 4 GB."""
    settings = V2_LITE | {"model_type": "deepseek_v3", "num_mtp_layers": 0}
    return four_layers("lite4", transformers.DeepseekV3Config, settings)


def linear4() -> Path:
    """Kimi Linear's first four layers, three of KDA and one of latent attention, with 32 of its 256 experts: 2 GB."""
    settings = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "num_local_experts": 32}
    settings |= {"pad_token_id": None}  # The other sizes are transformers' defaults.
    return four_layers("linear4", transformers.KimiLinearConfig, settings)


def flash4() -> Path:
    """Four layers of DeepSeek V4-Flash, of all three kinds, with 16 of its 256 experts, as a GGUF file: 2 GB."""
    path = cache_folder() / "flash4.gguf"
    if not path.exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_ORIGINAL)
        settings = {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1}
        settings |= {"n_routed_experts": 16, "vocab_size": len(tokenizer), "max_position_embeddings": 1 << 18}
        flash_gguf.write(path, settings, tokenizer)  # The other sizes are transformers' defaults.
    return path


def four_layers(name: str, kind: type[transformers.PreTrainedConfig], settings: dict[str, Any]) -> Path:
    folder = cache_folder() / name
    if not (folder / "tokenizer.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_ORIGINAL)
        sizes = {"num_hidden_layers": 4, "vocab_size": len(tokenizer), "max_position_embeddings": 32768}
        config = kind.from_dict(settings | sizes | {"bos_token_id": 1, "eos_token_id": 2})
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # With transformers' small embeddings, every token would go to the same few experts.
        model.get_input_embeddings().weight.data.normal_()
        model.save_pretrained(folder)
        if kind is transformers.KimiLinearConfig:
            publish_as_moonshot(folder)  # llama.cpp's converter knows no other layout.
        tokenizer.save_pretrained(folder)
    return folder


def lite4_in_fp8() -> Path:
    folder = cache_folder() / "lite4-fp8"
    if not (folder / "tokenizer.json").exists():
        folder.mkdir(exist_ok=True)
        publish(lite4(), folder, FP8)
        transformers.AutoTokenizer.from_pretrained(lite4()).save_pretrained(folder)
    return folder
