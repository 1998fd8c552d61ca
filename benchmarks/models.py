"""The checkpoints that the benchmarks run, made once and kept in the cache folder."""

from pathlib import Path

import torch
import transformers

from latentserve.kernels.cpu.build import cache_folder
from latentserve.workers.checkpoint import demo

V2_LITE = {
    "hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "first_k_dense_replace": 1,
    "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "routed_scaling_factor": 1.0,
    "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_group": 1, "topk_group": 1,
}  # fmt: skip


def lite4() -> Path:
    """Four layers as wide as DeepSeek-V2-Lite's, with random weights and the demo's vocabulary: 4 GB."""
    folder = cache_folder() / "lite4"
    if not (folder / "tokenizer.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(demo.ORIGINAL)
        sizes = {"num_hidden_layers": 4, "vocab_size": len(tokenizer), "max_position_embeddings": 8192}
        config = transformers.DeepseekV3Config(**V2_LITE, **sizes, bos_token_id=1, eos_token_id=2, num_mtp_layers=0)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # With transformers' small embeddings, every token would go to the same few experts.
        model.get_input_embeddings().weight.data.normal_()
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder
