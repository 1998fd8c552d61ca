"""The rotary frequencies against transformers' own."""

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from latentserve.workers.models import blocks

YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
FACTORS = [1 + pair / 7 for pair in range(32)]
LONGROPE = {"rope_type": "longrope", "short_factor": FACTORS, "long_factor": FACTORS}
LONGROPE |= {"original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 2.0},
    LLAMA3 | {"original_max_position_embeddings": 8192},
    LLAMA3 | {"original_max_position_embeddings": 8192, "high_freq_factor": 1.0},
    YARN,
    YARN | {"factor": None},
    YARN | {"factor": 0.5},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    YARN | {"mscale": 0.707},
    YARN | {"attention_factor": 1.3, "truncate": False},
    YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "truncate": False},
    YARN | {"original_max_position_embeddings": 64},
    LONGROPE,
    LONGROPE | {"factor": 1.0},
    LONGROPE | {"factor": 4.0, "attention_factor": 1.1},
]


@pytest.mark.parametrize("theta", [10.0, 10000, 5e6])
@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_the_waves_are_those_of_transformers_bit_for_bit(scaling, theta):
    config = LlamaConfig(head_dim=64, max_position_embeddings=163840, rope_parameters=scaling | {"rope_theta": theta})
    frequencies, amplitude = blocks.rotary(config, 64, interleaved=False).waves()
    theirs = LlamaRotaryEmbedding(config)
    assert torch.equal(frequencies, theirs.inv_freq)
    assert amplitude == theirs.attention_scaling
