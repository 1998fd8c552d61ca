"""Answers each row of a Ray Data dataset. Every actor has an `LLM` of its own, and no server is involved.

Run it with `python examples/ray_data.py [MODEL]`, after `pip install "ray[data]"`.
"""

import sys
from typing import Any

import ray

from latentserve.cluster.sdk import LLM, SamplingParams

COUNTRIES = ["France", "Japan", "Egypt", "Peru", "Canada", "Kenya", "Norway", "India"]


class Answer:
    def __init__(self, model: str | None) -> None:
        self.llm = LLM(model, max_model_len=2048)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        conversations = [[{"role": "user", "content": question}] for question in batch["question"]]
        results = self.llm.chat(conversations, SamplingParams(temperature=0, max_tokens=32), use_tqdm=False)
        return batch | {"answer": [result.outputs[0].text for result in results]}


def main(model: str | None = None) -> None:
    questions = ray.data.from_items([{"question": f"What is the capital of {country}?"} for country in COUNTRIES])
    gpus = int(ray.cluster_resources().get("GPU", 0))
    answers = questions.map_batches(
        Answer,
        fn_constructor_args=(model,),
        compute=ray.data.ActorPoolStrategy(size=gpus or 1),
        num_gpus=1 if gpus else 0,  # An engine sees only the GPUs that Ray has given to its actor.
        batch_size=1024,  # A batch should have several times the rows that an engine runs at once.
    )
    for row in answers.iter_rows():
        print(row["question"], row["answer"])


if __name__ == "__main__":
    main(*sys.argv[1:2])
