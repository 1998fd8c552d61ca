"""Teach the demo model, SmolLM2-135M, to answer in numbers, with TRL's GRPO on a CPU.

First: pip install trl, and latentserve serve --training-api --dtype float32 --logprobs-mode processed_logprobs
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from latentserve.cluster.sdk.trl import patch_trl
from latentserve.workers.checkpoint.locate import demo_folder

THINGS = ["answer", "total", "result", "price", "score", "distance", "next one", "best guess"]


def share_of_digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:  # TRL compares the log-probability of every sampled token with its own model's.
            gap = logs["sampling/sampling_logp_difference/max"]
            print(f"step {state.global_step:2}  reward {logs['reward']:.3f}  largest log-probability gap {gap:.6f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(demo_folder(), dtype=torch.float32)
# The last MLPs are enough for this task, and spare a CPU most of the backward pass.
model.requires_grad_(False)
for layer in model.model.layers[-6:]:
    layer.mlp.requires_grad_(True)

patch_trl()
with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=arguments.url,
        max_steps=arguments.steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=8,
        learning_rate=5e-4,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model,
        share_of_digits,
        config,
        train_dataset=Dataset.from_dict({"prompt": [f"The {thing} is" for thing in THINGS]}),
        processing_class=AutoTokenizer.from_pretrained(demo_folder()),
        callbacks=[Report()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
