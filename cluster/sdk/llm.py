"""`LLM`: offline generation with vLLM's interface, through the server's own code in a private engine."""

import asyncio
import base64
import io
import itertools
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from latentserve.cluster.client import ClientError
from latentserve.cluster.private_engine import EXIT_SECONDS, PrivateEngine
from latentserve.cluster.sdk.images import with_data_urls
from latentserve.cluster.sdk.outputs import RequestOutput
from latentserve.cluster.sdk.sampling import LoRARequest, SamplingParams
from latentserve.workers.protocol.tasks import together

Json = dict[str, Any]
Prompt = str | list[int] | Json  # Text, token IDs, or a dict with `prompt` or `prompt_token_ids`.
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
T = TypeVar("T")


class LLM:
    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None, **flags: Any
    ) -> None:
        """Loads a model, by default the demo. `flags` are those of `latentserve serve`, by our names or vLLM's."""
        self.engine = PrivateEngine({"model": model} | flags, config)
        self.request_ids = itertools.count()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:  # fmt: skip
        """Continues each prompt, and returns the results in the prompts' order."""
        if isinstance(prompts, str | dict) or (len(prompts) and isinstance(next(iter(prompts)), Integral)):
            prompts = [prompts]  # type: ignore[assignment]
        given = [prompt_fields(prompt) for prompt in prompts]
        bodies = self._bodies(given, sampling_params, lora_request)
        results = self._run("generate", bodies, use_tqdm)
        for result, body in zip(results, bodies, strict=True):
            result.prompt = body["prompt"] if isinstance(body["prompt"], str) else None
        return results

    def chat(
        self, messages: Sequence[Json] | Sequence[Sequence[Json]], sampling_params: Params = None, *,
        use_tqdm: bool = True, lora_request: Adapters = None, **fields: Any,
    ) -> list[RequestOutput]:  # fmt: skip
        """Answers one conversation or several. `fields` are those of a chat request, such as `tools`."""
        conversations = [messages] if len(messages) and isinstance(next(iter(messages)), dict) else messages
        given = [{"messages": list(map(with_data_urls, each))} | fields for each in conversations]
        bodies = self._bodies(given, sampling_params, lora_request)
        for body in bodies:
            if "logprobs" in body:
                body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        return self._run("chat", bodies, use_tqdm)

    def get_tokenizer(self) -> Any:
        """Returns the checkpoint's tokenizer, as transformers loads it."""
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(self.engine.tokenizer_folder)

    def close(self) -> None:
        """Ends the engine's processes. They also end when this object is collected, or its process ends."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _bodies(self, prompts: list[Json], params: Params, adapters: Adapters) -> list[Json]:
        each_params = each_of(params, len(prompts), "sampling_params")
        each_adapter = each_of(adapters, len(prompts), "lora_request")
        for adapter in dict.fromkeys(each_adapter):
            if adapter and adapter.lora_path:
                path = os.path.abspath(adapter.lora_path) if os.path.exists(adapter.lora_path) else adapter.lora_path
                self.engine.json("/offline/adapters", {"name": adapter.lora_name, "path": os.fspath(path)})
        bodies = []
        for prompt, own, adapter in zip(prompts, each_params, each_adapter, strict=True):
            # With no parameters, the checkpoint's defaults apply, as in vLLM.
            fields = own.as_fields() if own else {"max_tokens": SamplingParams.max_tokens}
            bodies.append(fields | {"model": adapter and adapter.lora_name} | prompt)
        return bodies

    def _run(self, route: str, bodies: list[Json], shows_progress: bool) -> list[RequestOutput]:
        self.engine.check_running()
        columns = (
            TextColumn("Prompts"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        rate = TextColumn("{task.description}")
        tokens = 0
        with Progress(*columns, rate, console=Console(stderr=True), disable=not shows_progress) as progress:
            bar = progress.add_task("", total=len(bodies))

            def advance(result: RequestOutput) -> None:
                nonlocal tokens
                tokens += sum(len(output.token_ids) for output in result.outputs)
                seconds = max(progress.tasks[0].elapsed or 0, 1e-3)
                progress.update(bar, advance=1, description=f"{tokens / seconds:,.0f} tokens/s")

            try:
                return in_own_loop(lambda: self._post_all(route, bodies, advance))
            except aiohttp.ClientError as error:
                self.engine.check_running(EXIT_SECONDS)
                raise ClientError(f"The connection to the engine failed: {error}.") from error

    async def _post_all(
        self, route: str, bodies: list[Json], advance: Callable[[RequestOutput], None]
    ) -> list[RequestOutput]:
        """Keeps the engine's slots full. A failure closes every connection, which aborts the other requests."""
        names = [str(next(self.request_ids)) for _ in bodies]
        results: dict[int, RequestOutput] = {}
        pending = enumerate(bodies)

        async def work() -> None:
            for index, body in pending:
                data = json.dumps(body, default=lambda array: array.tolist())
                async with session.post(f"{self.engine.url}/offline/{route}", data=data) as reply:
                    answer = json.loads(await reply.read())
                if error := answer.get("error"):
                    raise ClientError(f"Prompt {index}: {error['message']}", error.get("code"), reply.status)
                results[index] = as_output(answer | {"request_id": names[index]})
                advance(results[index])

        connections = min(self.engine.sequences * 5 // 4 + 4, os.sysconf("SC_OPEN_MAX") // 2)
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, headers=self.engine.headers, timeout=timeout) as session:
            await together(*(work() for _ in range(connections)))
        return [results[index] for index in range(len(bodies))]


def as_output(answer: Json) -> RequestOutput:
    result = msgspec.convert(answer, RequestOutput, str_keys=True)
    for output in result.outputs:
        if output.routed_experts:
            output.routed_experts = np.load(io.BytesIO(base64.b64decode(output.routed_experts)))
    return result


def prompt_fields(prompt: Any) -> Json:
    fields = dict(prompt) if isinstance(prompt, dict) else {"prompt": prompt}
    given = fields.pop("prompt_token_ids", fields.get("prompt"))
    given = given.tolist() if hasattr(given, "tolist") else given
    if fields.get("multi_modal_data"):
        raise ValueError("multi_modal_data is not supported in `generate`; give images to `chat`.")
    are_ids = isinstance(given, Sequence) and all(isinstance(each, Integral) for each in given)
    if not (isinstance(given, str) or are_ids):
        raise TypeError("A prompt is a string, a list of token IDs, or a dict with `prompt` or `prompt_token_ids`.")
    return fields | {"prompt": given}


def each_of(given: T | Sequence[T], count: int, name: str) -> Sequence[T]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"There are {count} prompts, and {len(given)} entries in {name}.")
    return given


def in_own_loop(work: Callable[[], Any]) -> Any:
    """Runs a coroutine in another thread, since a notebook's own has a running loop. Ctrl-C cancels it."""
    started: Future[asyncio.Task[Any]] = Future()

    async def run() -> Any:
        started.set_result(task := asyncio.create_task(work()))
        return await task

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(asyncio.run, run())
        try:
            return result.result()
        except KeyboardInterrupt:
            if not result.done():
                started.result().get_loop().call_soon_threadsafe(started.result().cancel)
            raise
