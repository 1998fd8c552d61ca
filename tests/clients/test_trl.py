"""TRL's clients against every route of --training-api. The trainer's own model says what the server should answer."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import tiny_adapters
import torch
from accelerate import PartialState
from servers import Server, free_port, wait_for
from trl.generation.async_vllm_client import AsyncVLLMClient

from latentserve.cluster.client import ClientError
from latentserve.cluster.sdk.trl import patch_trl
from latentserve.workers.protocol.weight_group import WeightGroup

PROMPT = list(range(5, 45))  # It fills pages, so that an older version's could be hit.
FLAGS = ["--training-api", "--dtype", "float32", "--logprobs-mode", "processed_logprobs"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write("v3", tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def model(folder):
    return tiny.oracle(folder)


@pytest.fixture(scope="module")
def trained(folder):
    layout = ["--groups", 2, "--tensor-parallel", 2]
    with Server(folder, *FLAGS, *layout, "--max-logprobs", 100, "--enable-lora") as server:
        yield server


@pytest.fixture(scope="module")
def client(trained):
    client = patch_trl()(trained.url)
    client.init_communicator("cpu")
    yield client
    client.close_communicator()


@pytest.fixture(scope="module")
def steering(trained):
    PartialState(cpu=True)  # This client's logger needs it.
    return AsyncVLLMClient(trained.url, timeout=120)


def perturb(model):
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)


def check_serves(client, model):
    """Eight prompts reach both groups."""
    prompts = [[first, *PROMPT] for first in range(8)]
    found = client.generate(prompts, n=2, max_tokens=6, temperature=0.7)
    for index, (tokens, logprobs) in enumerate(zip(found["completion_ids"], found["logprobs"], strict=True)):
        prompt = prompts[index // 2]
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
        expected = (logits / 0.7).log_softmax(-1).gather(1, torch.tensor(tokens)[:, None])
        assert torch.allclose(torch.tensor(logprobs), expected, atol=1e-3)


def long_reply(server, **fields):
    fields |= {"max_tokens": 400, "ignore_eos": True, "return_weight_versions": True}
    reply = ThreadPoolExecutor(1).submit(server.complete, PROMPT, **fields)
    wait_for(lambda: any(group["running"] for group in server.request("/v1/cluster")[1]["groups"]), pause=0.005)
    return reply


def test_an_adapter_is_loaded_and_unloaded(trained, client, folder, tmp_path, monkeypatch):
    adapted = tiny_adapters.write(folder, tmp_path)
    assert client.get_server_info()["lora_config"]["max_lora_rank"] == 16
    client.load_lora_adapter("policy", str(tmp_path))
    monkeypatch.setattr(client, "model", "policy")
    check_serves(client, adapted)
    client.unload_lora_adapter("policy")
    assert [each.id for each in trained.client.models.list()] == [trained.model]


def test_every_update_reaches_every_group(client, model):
    assert client.get_world_size() == 4
    check_serves(client, model)
    perturb(model)
    client.update_model_params(model)
    check_serves(client, model)

    model.model.norm.weight.data *= 1.5
    model.lm_head.weight.data *= 0.5
    with client.weight_update():
        client.update_named_param("model.norm.weight", model.model.norm.weight)
        client.update_named_param("lm_head.weight", model.lm_head.weight)
        client.update_named_params([], iter([]))
    client.reset_prefix_cache()
    client.reset_encoder_cache()
    check_serves(client, model)


def test_chats_scores_and_token_ids(client, model):
    found = client.chat([[{"role": "user", "content": "Hi"}]], n=2, max_tokens=4)
    assert [[ids[0] for ids in each] for each in found["logprob_token_ids"]] == found["completion_ids"]
    scores = client.get_sequence_logprobs([PROMPT], [1])
    expected = model(torch.tensor([PROMPT])).logits[0, :-1].detach().log_softmax(-1).topk(100).values
    assert torch.allclose(torch.tensor(scores["logprobs"][0]), expected, atol=1e-3)
    greedy = client.generate([PROMPT], features=[None], temperature=0, max_tokens=4)  # /inference/v1/generate
    assert greedy["completion_ids"] == client.generate([PROMPT], temperature=0, max_tokens=4)["completion_ids"]


def test_a_broken_off_or_refused_update_changes_nothing(client, model):
    with pytest.raises(KeyboardInterrupt), client.weight_update():
        client.update_named_param("model.norm.weight", 2 * model.model.norm.weight)
        raise KeyboardInterrupt
    metadata = [(name, "float32", list(each.shape)) for name, each in model.named_parameters()]
    with pytest.raises(ValueError, match="shorter"):  # The trainer hangs up after the first tensor.
        client.update_named_params(metadata, iter([(metadata[0][0], torch.zeros(metadata[0][2]))]))
    with pytest.raises(Exception, match=r"no\.such\.weight"):
        client.update_named_param("no.such.weight", torch.ones(3))
    check_serves(client, model)


def test_a_refused_trainer_is_told_why_and_can_send_again(trained, client, model):
    client.sender.start()
    assert trained.request("/sleep", {})[0] == 200
    with pytest.raises(RuntimeError, match="put to sleep"):
        client.sender.stream([("model.norm.weight", "float32", [3])], [torch.ones(3)])
    with pytest.raises(ClientError, match="asleep"):
        client.sender.connect()
    assert trained.request("/wake_up", {})[0] == 200
    client.update_model_params(model)
    check_serves(client, model)


def test_the_asynchronous_client_makes_each_call_of_an_update(client, steering, model):
    client.close_communicator()
    port, size = free_port(), steering.get_world_size() + 1
    info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
    norm = model.model.norm.weight.data.mul_(0.8)
    with ThreadPoolExecutor(1) as thread:
        joining = thread.submit(WeightGroup, "127.0.0.1", port, 0, size, "gloo", 60, "127.0.0.1")
        steering.init_weight_transfer_engine(info | {"backend": "gloo"})
        steering.start_weight_update()
        thread.submit(joining.result().broadcast, norm)
        steering.update_weights({"names": ["model.norm.weight"], "dtype_names": ["float32"], "shapes": [norm.shape]})
        steering.finish_weight_update()
    joining.result().close()
    check_serves(client, model)


def test_a_kept_reply_says_which_versions_wrote_it_and_an_aborted_one_says_so(trained, client, steering, model):
    steering.wait_for_server_ready()
    assert steering.get_dtype() == "torch.float32" and steering.get_max_model_len() > 440
    assert trained.request("/update_weight_version", {"new_version": "old"})[0] == 200
    reply = long_reply(trained)
    steering.pause()
    assert trained.request("/is_paused")[1] == {"is_paused": True} and trained.request("/health")[0] == 200
    perturb(model)
    client.sender.send(dict(model.named_parameters()), "new")
    steering.resume()
    old, new = reply.result()["weight_versions"]
    assert (old["version"], old["start"], old["end"]) == ("old", 0, new["start"])
    assert (new["version"], new["end"]) == ("new", 400)

    reply = long_reply(trained)
    assert trained.request("/abort_requests", {})[1]["aborted"] == 1
    assert reply.result()["finish_reason"] == "abort"


@pytest.mark.parametrize("level", [1, 2])
def test_sleeping_and_waking(trained, client, model, level):
    assert trained.request(f"/sleep?level={level}", {})[0] == 200
    assert trained.request("/wake_up?tags=weights", {})[1]["status"] == "sleeping"
    model.model.norm.weight.data *= 1.1
    client.update_named_param("model.norm.weight", model.model.norm.weight)
    assert trained.request("/is_sleeping")[1] == {"is_sleeping": True}
    assert trained.request("/wake_up", {})[1]["status"] == "awake"
    check_serves(client, model)


def test_a_rebuilt_group_never_serves_older_weights_under_either_router(trained, client, model, tmp_path):
    def rebuild():
        restarts = trained.group()["restarts"]
        os.kill(trained.group()["ranks"][0]["pid"], signal.SIGKILL)
        wait_for(lambda: trained.group()["restarts"] > restarts and trained.ready(2), 180)

    def stale():
        return trained.request("/weight_info")[1]["stale_groups"]

    rebuild()
    wait_for(trained.standby)
    os.kill(trained.request("/v1/cluster")[1]["router"]["pid"], signal.SIGKILL)
    wait_for(lambda: trained.ready(2))
    assert len(stale()) == 1
    check_serves(client, model)
    client.update_model_params(model)
    assert stale() == []
    check_serves(client, model)

    perturb(model)
    model.save_pretrained(tmp_path)
    body = {"model_path": str(tmp_path), "weight_version": 7}
    assert trained.request("/update_weights_from_disk", body) == (200, {"success": True, "weight_version": "7"})
    rebuild()
    wait_for(lambda: not stale())
    check_serves(client, model)
    assert trained.request("/shutdown_weight_transfer_engine", {})[0] == 200


def test_the_grpo_example_trains_against_the_weights_that_it_has_sent():
    with Server(*FLAGS, "--tensor-parallel", 1) as server:
        example = Path(__file__).parents[2] / "examples" / "grpo.py"
        output = subprocess.check_output([sys.executable, example, server.url, "--steps=3"], text=True, timeout=600)
    gaps = [float(gap) for gap in re.findall(r"gap (\S+)", output)]
    assert len(gaps) == 3 and max(gaps) < 1e-3
