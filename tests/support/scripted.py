"""The real HTTP app on loopback, in this process, in front of an engine that says what a test tells it to."""

import asyncio
import collections
import socket
import threading
from itertools import takewhile
from operator import eq

import httpx2
import openai
import uvicorn
from servers import wait_for

from latentserve.cluster.api.routes import create_api
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.metrics import ingress_metrics
from latentserve.cluster.ingress.models import Models
from latentserve.workers.protocol.grammar_limits import new_matcher
from latentserve.workers.protocol.messages import Delivery, Logprob, Opening, Output

PAGE = 16
STEP = 3  # Tokens.
# A hybrid model's: it reads `thinking` alone, lists tools, takes arguments as objects, and keeps earlier reasoning.
THINKER = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls %}<tool_call>\n"
    "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if thinking else '' }}{% endif %}"
)


def api_of(generator):
    return create_api(Models(generator.settings, [generator]))


def calling(name, arguments):
    """A call as a Hermes model writes it. `arguments` is JSON."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class ScriptedRouter:
    """In place of the router and the ranks. A reply that its grammar forbids fails, and full pages count as cached."""

    can_generate = ready = True

    def __init__(self, language, model="model"):
        self.tokenizer = language.tokenizer
        self.end = language.model.end_tokens[0]
        self.longest = language.model.context
        self.metrics = ingress_metrics().of(model)
        self.news = Delivery([])
        self.replies = collections.deque()
        self.submits = []
        self.running = {}

    def admit(self, tenant):
        pass

    def submit(self, submit, sink):
        reply = self.replies.popleft() if self.replies else "Yes."
        self.running[submit.key] = asyncio.create_task(self._send(self._outputs(submit, reply), sink))
        self.submits.append(submit)

    def abort(self, key):
        if task := self.running.pop(key, None):
            task.cancel()

    async def _send(self, outputs, sink):
        for output in outputs:
            sink.put([output])
            await asyncio.sleep(0.001)

    def _outputs(self, submit, reply):
        sampling, done = submit.sampling, len(submit.generated)
        if isinstance(reply, Exception):
            return [Output(submit.key, done, [], "error", str(reply))]
        tokens = [*self.tokenizer.encode(reply, add_special=False), self.end]
        if not self._fits(sampling.grammar, submit.generated + tokens):
            return [Output(submit.key, done, [], "invalid", f"The grammar forbids {reply!r}.")]
        finish = "stop" if done + len(tokens) <= sampling.max_tokens else "length"
        tokens = tokens[: sampling.max_tokens - done]
        prompt_scores = scores(submit.prompt[1:], sampling.logprobs) if sampling.score_prompt else []
        outputs = []
        for at in range(0, len(tokens), STEP):
            step = tokens[at : at + STEP]
            outputs.append(Output(submit.key, done + at, step, scores=scores(step, sampling.logprobs)))
        outputs[0] = outputs[0]._replace(opening=Opening(0, self._cached(submit), prompt_scores, ""), group="group0")
        return [*outputs[:-1], outputs[-1]._replace(finish=finish)]

    def _fits(self, grammar, tokens):
        if not grammar:
            return True
        matcher = new_matcher(self.tokenizer.guide, grammar)
        return matcher.consume_tokens(tokens[:-1]) and matcher.is_accepting()

    def _cached(self, submit):
        earlier = [each.prompt for each in self.submits if each.scope == submit.scope]
        shared = max((len(list(takewhile(bool, map(eq, submit.prompt[:-1], each)))) for each in earlier), default=0)
        return shared // PAGE * PAGE


def scores(tokens, count):
    if count is None:
        return None
    return [Logprob(-0.5, [(token + rank, -0.5 - rank) for rank in range(count)]) for token in tokens]


class ScriptedServer:
    def __init__(self, settings):
        self.settings = settings
        self.model = settings.name
        self.language = Language(settings)
        self.router = ScriptedRouter(self.language, settings.name)
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply's body would wait 40 ms.
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.key = settings.api_key[0].get_secret_value() if settings.api_key else "none"
        self.http = httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {self.key}"}, timeout=60)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=60, _strict_response_validation=True
        )
        config = uvicorn.Config(self._app, factory=True, lifespan="off", log_level="warning")
        self.uvicorn = uvicorn.Server(config)
        self.thread = threading.Thread(target=self.uvicorn.run, args=[[self.socket]], daemon=True)
        self.thread.start()
        wait_for(lambda: self.uvicorn.started, pause=0.01)

    def _app(self):
        return api_of(Generator(self.settings, self.language, self.router))

    def say(self, *replies):
        """What the model writes next, a reply for each choice. An exception stands for a failure of the engine."""
        self.router.replies = collections.deque(replies)

    def reset(self):
        self.say()
        self.router.submits.clear()

    @property
    def submit(self):
        return self.router.submits[-1]

    @property
    def prompt(self):
        """The latest, as text."""
        return self.language.tokenizer.decode(self.submit.prompt, skip_special=False)

    def stop(self):
        self.uvicorn.should_exit = True
        self.thread.join()
