"""The checkpoints that the benchmarks run, made once and kept in the cache folder."""

from pathlib import Path

import torch
import transformers
from published import publish
from shapes import FP8, V2_LITE

from latentserve.kernels.folders import cache_folder
from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL


def lite4() -> Path:
    """Four layers as wide as DeepSeek-V2-Lite's, with random weights and the demo's vocabulary: 4 GB."""
    folder = cache_folder() / "lite4"
    if not (folder / "tokenizer.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_ORIGINAL)
        sizes = {"num_hidden_layers": 4, "vocab_size": len(tokenizer), "max_position_embeddings": 32768}
        sizes |= {"model_type": "deepseek_v3", "bos_token_id": 1, "eos_token_id": 2, "num_mtp_layers": 0}
        config = transformers.DeepseekV3Config.from_dict(V2_LITE | sizes)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # With transformers' small embeddings, every token would go to the same few experts.
        model.get_input_embeddings().weight.data.normal_()
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def lite4_in_fp8() -> Path:
    folder = cache_folder() / "lite4-fp8"
    if not (folder / "tokenizer.json").exists():
        folder.mkdir(exist_ok=True)
        publish(lite4(), folder, FP8)
        transformers.AutoTokenizer.from_pretrained(lite4()).save_pretrained(folder)
    return folder
