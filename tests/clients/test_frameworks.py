"""Other projects' clients, against the demo model. `make client-test` runs these."""

import json
import os
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from langchain_openai import ChatOpenAI

from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL

from .frameworks import Capital

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_langchain_invokes_streams_and_gets_structure_and_calls(server):
    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model=server.model, temperature=0, max_tokens=60)
    answer = model.invoke(QUESTION)
    assert "Paris" in answer.content and answer.content == "".join(chunk.content for chunk in model.stream(QUESTION))
    assert model.with_structured_output(Capital).invoke(QUESTION).city == "Paris"
    [call] = model.bind_tools([Capital], tool_choice="any", parallel_tool_calls=False).invoke(QUESTION).tool_calls
    assert call["name"] == "Capital" and Capital(**call["args"])


def test_lm_evaluation_harness_gets_transformers_log_likelihoods(server, tmp_path):
    rows = [{"q": "The capital of France is", "a": ["Paris", "a large pear"]}, {"q": "2 + 2 =", "a": ["4", "naïve"]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": "rows.jsonl"},
        "test_split": "train",
    }
    task |= {"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_choice": "a", "doc_to_target": 0}
    (tmp_path / "local.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))
    target = f"model={server.model},base_url={server.url}/v1/completions,tokenizer={DEMO_ORIGINAL}"
    command = [sys.executable, "-m", "lm_eval", "--model=local-completions", f"--model_args={target}", "--batch_size=2"]
    command += ["--tasks=local.yaml", "--log_samples", "--output_path=out"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(DEMO_ORIGINAL), tiny.oracle(DEMO_ORIGINAL)
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=300)

    def likelihood(question, answer):
        tokens, start = torch.tensor(tokenizer.encode(f"{question} {answer}")), len(tokenizer.encode(question))
        logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1).detach()
        return float(logprobs.gather(1, tokens[1:, None])[start - 1 :].sum())

    samples = map(json.loads, next(tmp_path.glob("out/*/samples*")).read_text().splitlines())
    found = [float(value) for sample in samples for value, _ in sample["filtered_resps"]]
    assert found == pytest.approx([likelihood(row["q"], answer) for row in rows for answer in row["a"]], abs=1e-3)
