"""The sizes of published models, for work that needs no weights."""

from dataclasses import replace

import torch

from latentserve.kernels.quantized import Quantized
from latentserve.workers.check.random_weights import FORMATS, random_quantized
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.layers.weight_spec import Role, by_name
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.spec import Quantization

MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
MLA |= {"max_position_embeddings": 163840, "dtype": "bfloat16"}
V2_LITE = MLA | {
    "model_type": "deepseek_v2", "vocab_size": 102400, "num_hidden_layers": 27, "hidden_size": 2048,
    "intermediate_size": 10944, "moe_intermediate_size": 1408, "first_k_dense_replace": 1, "n_routed_experts": 64,
    "n_shared_experts": 2, "num_experts_per_tok": 6, "routed_scaling_factor": 1.0, "num_attention_heads": 16,
    "num_key_value_heads": 16, "q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1,
}  # fmt: skip
V2 = V2_LITE | {
    "num_hidden_layers": 60, "hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536,
    "n_routed_experts": 160, "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
    "topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3, "routed_scaling_factor": 16.0,
}  # fmt: skip
V3 = V2 | {
    "model_type": "deepseek_v3", "vocab_size": 129280, "num_hidden_layers": 61, "hidden_size": 7168,
    "intermediate_size": 18432, "moe_intermediate_size": 2048, "first_k_dense_replace": 3, "n_routed_experts": 256,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "topk_method": "noaux_tc", "topk_group": 4,
    "routed_scaling_factor": 2.5, "norm_topk_prob": True,
}  # fmt: skip
INDEXED = {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
V32 = V3 | INDEXED
KIMI_LINEAR = MLA | {
    "model_type": "kimi_linear", "vocab_size": 163840, "num_hidden_layers": 2, "hidden_size": 2304, "q_lora_rank": None,
    "layer_types": ["linear_attention", "full_attention"], "first_k_dense_replace": 2, "intermediate_size": 9216,
    "num_attention_heads": 32, "num_key_value_heads": 32, "linear_num_heads": 32, "linear_head_dim": 128,
}  # fmt: skip
FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
        "activation_scheme": "dynamic",
    }
}
# transformers' defaults are V4-Flash's sizes. This has a layer of each kind.
V4 = FP8 | {
    "model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1,
    "expert_dtype": "fp4", "num_nextn_predict_layers": 0, "max_position_embeddings": 20000, "dtype": "bfloat16",
}  # fmt: skip
QWEN3 = {
    "model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 36, "hidden_size": 4096, "head_dim": 128,
    "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40960,
}  # fmt: skip
DEMO = {
    "model_type": "deepseek_v3", "vocab_size": 49152, "num_hidden_layers": 30, "first_k_dense_replace": 30,
    "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 9,
    "q_lora_rank": None, "kv_lora_rank": 192, "qk_nope_head_dim": 64, "qk_rope_head_dim": 192, "v_head_dim": 64,
    "max_position_embeddings": 8192, "tie_word_embeddings": True, "dtype": "bfloat16",
}  # fmt: skip
# As a Q4_K_M file mixes them. A tensor takes the first format whose key is in its name.
FOUR_BITS = {"lm_head": FORMATS["Q6_K"], "kv_b_proj": None, "_proj": FORMATS["Q4_K"], "embed": FORMATS["Q4_K"]}


def weights_of(model, rank=0, size=1):
    """The tensors that one rank reads, by name."""
    return by_name(model.weights(model.shard(rank, size)))


def format_named(model, name):
    return model.format_of(weights_of(model)[name])


def loaded_decoder(source, *arguments, **options):
    decoder = Decoder(source.model, *arguments, **options)
    decoder.load(source)
    return decoder


class OneOfMany(Collectives):
    """A rank whose group is not there."""

    def gather(self, x):
        return x.expand(self.size, *x.shape)


class RandomWeights:
    """A checkpoint that makes each slice up, on the device, as it is asked for."""

    def __init__(self, config, device, formats=None):
        """`formats`, such as `FOUR_BITS`, takes the place of the config's quantization."""
        self.model, self.device = declared_model(config), device
        if formats:

            def format_of(weight):
                return next((format for key, format in formats.items() if key in weight.name), None)

            self.model = replace(self.model, quantization=Quantization("random", 128, format_of))
        self.weights = by_name([*self.model.weights(), *self.model.mtp_weights()])

    def read(self, name, rows=None, columns=None):
        whole = self.weights[name].shape
        shape = [size if part is None else len(part) for size, part in zip(whole, (rows, columns), strict=False)]
        if len(shape) == 1:
            return torch.full(shape, float("norm" in name), device=self.device)
        if self.weights[name].role is Role.INDICES:
            return torch.randint(self.model.experts, shape, device=self.device)
        format = self.model.format_of(self.weights[name])
        if format and columns:
            format = format.from_column(columns.start)
        if format and not format.e4m3:
            with self.device:
                return random_quantized(format, *shape)
        spread = 1 if "embed" in name else whole[1] ** -0.5
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        if not values.is_meta:  # There it would draw nothing, and slowly.
            values.normal_(std=50 if format else spread)
        if format:
            scales = torch.full([shape[0], format.blocks(shape[1])], spread / 50, device=self.device)
            return Quantized(format, values.to(torch.float8_e4m3fn).view(torch.uint8), scales)
        return values

    def prefetch(self, name, rows=None):
        pass

    def has_mtp_layer(self):
        return self.model.has_mtp

    def fingerprint(self, thorough, progress):
        return "random"
