"""Random LoRA adapters for the small checkpoints, written and scored by peft."""

import peft
import tiny
import torch


def write(base, folder, seed=0, **fields):
    """Returns peft's model. By default every linear layer has an adapter of rank 4."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | fields)
    model = peft.get_peft_model(tiny.oracle(base), config)
    for name, tensor in model.named_parameters():
        if "lora_" in name:  # peft starts one factor at zero.
            tensor.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model.eval()
