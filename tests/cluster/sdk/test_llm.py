"""`LLM` and `latentserve batch` with no server: real child processes, and transformers as the oracle."""

import asyncio
import functools
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import tiny
import tiny_adapters
import torch
from servers import wait_for

from latentserve.cluster.cli import batch
from latentserve.cluster.sdk import LLM, ClientError, LoRARequest, SamplingParams, StructuredOutputsParams

PROMPTS = [[5, 9, 200, 31], [77] * 40, [8]]
GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=2, prompt_logprobs=0)


@pytest.fixture(scope="module")
def engine_log(tmp_path_factory):
    return tmp_path_factory.mktemp("engine") / "stderr"


@pytest.fixture(scope="module")
def llm(checkpoint, engine_log):
    flags = {"enable_lora": True, "enable_return_routed_experts": True, "max_num_seqs": 2}
    with engine_log.open("w") as log, mock.patch("subprocess.Popen", functools.partial(subprocess.Popen, stderr=log)):
        llm = LLM(checkpoint("v3"), max_model_len=2048, **flags)
    with llm:
        yield llm


def ranks_of(llm):
    children = psutil.Process(llm.engine.process.pid).children()
    return [child for child in children if "latentserve.workers.process" in child.cmdline()]


def assert_follows(model, result):
    [output] = result.outputs
    tokens = result.prompt_token_ids + output.token_ids
    with torch.no_grad():
        expected = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    assert output.token_ids == expected[-5:].argmax(-1).tolist()
    found = [
        each[token].logprob
        for token, each in zip(tokens[1:], result.prompt_logprobs[1:] + output.logprobs, strict=True)
    ]
    assert found == pytest.approx(expected[range(len(found)), tokens[1:]].tolist(), abs=1e-3)
    assert output.cumulative_logprob == pytest.approx(sum(found[-5:]))
    assert [[entry.rank for entry in each.values()] for each in output.logprobs] == [[1, 2]] * 5


def test_more_prompts_than_slots_come_back_in_order_as_transformers_has_them(llm, checkpoint, capsys):
    results = llm.generate([{"prompt_token_ids": PROMPTS[0]}, *PROMPTS[1:]] * 4, GREEDY)
    assert [result.prompt_token_ids for result in results] == PROMPTS * 4
    for result in results[-3:]:
        assert_follows(tiny.oracle(checkpoint("v3")), result)
    assert "12/12" in capsys.readouterr().err


def test_an_adapter_applies_to_its_own_prompts(llm, checkpoint, tmp_path):
    tuned = tiny_adapters.write(checkpoint("v3"), tmp_path)
    adapted, plain = llm.generate(PROMPTS[:2], GREEDY, lora_request=[LoRARequest("tuned", 1, tmp_path), None])
    assert_follows(tuned, adapted)
    assert_follows(tiny.oracle(checkpoint("v3")), plain)
    with pytest.raises(ClientError, match="adapter_config"):
        llm.generate("a", lora_request=LoRARequest("other", 2, checkpoint("v3")))


def test_a_trainers_fields_work(llm):
    params = SamplingParams(n=2, max_tokens=4, allowed_token_ids=[40, 41], logprob_token_ids=[7, 8])
    for output in llm.generate(PROMPTS[0], params)[0].outputs:
        assert set(output.token_ids) <= {40, 41}
        assert [set(each) for each in output.logprobs] == [{token, 7, 8} for token in output.token_ids]
        assert len(output.routed_experts) == len(PROMPTS[0]) + 3


def test_a_named_token_has_no_rank_unless_it_was_drawn(llm):
    [best] = llm.generate(PROMPTS[0], GREEDY)[0].outputs[0].token_ids[:1]
    params = SamplingParams(temperature=0, max_tokens=1, logprob_token_ids=[best + 1, best], detokenize=False)
    [found] = llm.generate(PROMPTS[0], params)[0].outputs[0].logprobs
    assert {token: entry.rank for token, entry in found.items()} == {best: 1, best + 1: None}


def test_the_tokenizers_ids_are_a_prompt_as_a_list_or_an_array(llm):
    ids = llm.get_tokenizer().encode("Hello there")
    for prompt in ("Hello there", ids, np.array(ids), list(np.array(ids))):
        assert [result.prompt_token_ids for result in llm.generate(prompt, GREEDY)] == [ids]


def test_a_chat_has_the_text_of_the_openai_route_even_in_a_running_loop(llm):
    messages = [{"role": "user", "content": "Hello"}]
    pattern = StructuredOutputsParams(regex="[a-z]{9}!!")

    async def in_a_notebook():
        return llm.chat(messages, SamplingParams(n=2, seed=3, stop="!", structured_outputs=pattern), use_tqdm=False)

    [result] = asyncio.run(in_a_notebook())
    body = {"messages": messages, "n": 2, "seed": 3, "stop": "!", "guided_regex": pattern.regex}
    choices = llm.engine.json("/chat/completions", body)["choices"]
    assert [output.text for output in result.outputs] == [choice["message"]["content"] for choice in choices]
    assert [(len(output.text), output.stop_reason) for output in result.outputs] == [(9, "!")] * 2
    assert "Hello" in result.prompt


def test_a_bad_prompt_is_named_and_ctrl_c_frees_the_slots_quietly(llm, engine_log):
    with pytest.raises(ClientError, match=r"Prompt 1: .*vocabulary"):
        llm.generate([[1], [10**6]])
    with pytest.raises(TypeError, match="A prompt is"):
        llm.generate([["two", "texts"]])
    with pytest.raises(ValueError, match="2 prompts, and 1 entries"):
        llm.generate(["a", "b"], [GREEDY])
    with pytest.raises(ValueError, match="multi_modal_data"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": "cat.png"}})
    with socket.create_connection(("127.0.0.1", urlsplit(llm.engine.url).port)) as cut_off:
        head = "POST /v1/offline/generate HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9\r\n"
        cut_off.sendall(f"{head}Authorization: {llm.engine.headers['Authorization']}\r\n\r\n{{".encode())
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 1000, SamplingParams(n=100, max_tokens=2000, ignore_eos=True))
    assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == 5
    assert "Traceback" not in engine_log.read_text()


def test_a_dead_rank_fails_the_call_with_its_cause(llm):
    """This comes last, since it ends the module's engine."""
    [rank] = ranks_of(llm)
    threading.Timer(0.2, rank.kill).start()
    with pytest.raises(ClientError, match="Rank 0 has ended with the status -9"):
        llm.generate(["a"] * 1000, SamplingParams(max_tokens=2000, ignore_eos=True))


@pytest.mark.slow
def test_two_ranks_agree_with_transformers_and_end_with_their_owner(checkpoint, tmp_path, monkeypatch):
    tuned = tiny_adapters.write(checkpoint("v3"), tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    llm = LLM(checkpoint("v3"), tensor_parallel_size=2, lora_modules=[f"tuned={tmp_path}"])
    assert_follows(tuned, llm.generate(PROMPTS[1], GREEDY, lora_request=LoRARequest("tuned"))[0])
    ranks = ranks_of(llm)
    assert len(ranks) == 2
    [folder] = tmp_path.glob("latentserve-*")
    llm.engine.process.stdin.close()  # As the system does when the owner is killed.
    wait_for(lambda: all(not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE for rank in ranks))
    assert not folder.exists()


@pytest.mark.slow
def test_a_setting_that_needs_a_server_is_refused_by_name(checkpoint):
    with pytest.raises(ClientError, match="--groups needs `latentserve serve`"):
        LLM(checkpoint("v3"), groups=2)


@pytest.mark.slow
def test_a_batch_loads_its_rows_model_when_no_server_is_running(checkpoint, tmp_path, monkeypatch):
    body = {"model": str(checkpoint("v3")), "prompt": PROMPTS[0], "max_tokens": 1, "temperature": 0}
    bodies = [body | {"return_token_ids": True}, body | {"top_p": 7}]
    rows = [
        {"custom_id": str(n), "method": "POST", "url": "/v1/completions", "body": each} for n, each in enumerate(bodies)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setattr(batch, "DEFAULT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        batch.batch(str(tmp_path / "in.jsonl"))
    [choice] = json.loads((tmp_path / "in.output.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["token_ids"] == [tiny.oracle(checkpoint("v3"))(torch.tensor(PROMPTS[:1])).logits[0, -1].argmax()]
    assert "top_p" in (tmp_path / "in.errors.jsonl").read_text()
