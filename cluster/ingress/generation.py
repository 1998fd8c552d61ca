"""The one generation path: prompts' tokens and parameters in, a reply out."""

import copy
import dataclasses
import random
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from latentserve.cluster.errors import ApiError, ContextOverflow, naming_prompt
from latentserve.cluster.ingress.allowances import Allowances
from latentserve.cluster.ingress.choice import Choice, ParseOptions
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.handles import edited_tokens, scope_of
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.reply import Reply
from latentserve.cluster.ingress.router_client import RouterClient
from latentserve.cluster.parameters import Parameters
from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.adapters import OWN
from latentserve.cluster.text.reasoning import Thinking
from latentserve.workers.protocol.grammar_limits import prompt_name
from latentserve.workers.protocol.messages import BACKGROUND, Image, Key, Sampling, Scope, Submit

MAX_SEQUENCES = 2048  # A request's prompts times its `n`.
# Each choice has a copy of its prompt on rank 0, and each prompt a copy of the bias and the grammar.
MAX_CHOICE_TOKENS = 1 << 24
MAX_BIASES = 1 << 20
MAX_ALLOWED = 1 << 23
MAX_GRAMMAR_BYTES = 32 << 20
MAX_PROMPT_SCORES = 1 << 23
BAN = -1e9  # A bias that no logit overcomes. Checkpoints are JSON, which has no infinity.


@dataclass(frozen=True, slots=True)
class Job:
    """The prompts and options that an endpoint has prepared from a request."""

    prompts: list[list[int]]
    param: str  # The request field that the prompts came from.
    grammar: str | None = None
    logprobs: int | None = None
    score_prompt: bool = False
    parsing: ParseOptions = field(default_factory=ParseOptions)
    prediction: tuple[int, ...] = ()
    logprobs_param: str = "logprobs"  # The request field that `logprobs` came from.
    logprob_tokens: tuple[int, ...] = ()
    allowed_tokens: tuple[int, ...] = ()
    experts_from: int | None = None
    images: tuple[Image, ...] = ()  # A job with images has one prompt.


class Generator:
    """Admits requests and starts replies for one version of one model."""

    def __init__(
        self, settings: Settings, language: Language, router: RouterClient, allowances: Allowances | None = None
    ) -> None:
        self.settings = settings
        self.language = language
        self.router = router
        self.allowances = allowances or Allowances()
        self.model = language.model
        self.tokenizer = language.tokenizer
        self.seeds = random.SystemRandom() if settings.seed is None else random.Random(settings.seed)
        self.holders: set[object] = set()
        self.base_name = settings.name  # An adapter's requests are counted and paced under its model's name.
        self.adapter = next((module for module in settings.lora_modules if module.name == OWN), None)

    @cached_property
    def adapters(self) -> dict[str, "Generator"]:
        """A generator for each of the model's adapters, by name. It shares all else with this one."""
        found = {}
        for module in self.settings.lora_modules:
            if module.name != OWN:
                adapted = found[module.name] = copy.copy(self)
                adapted.settings = self.settings.model_copy(update={"served_model_name": (module.name,)})
                adapted.adapter = module
        return found

    def scope(self, salt: str, tenant: str) -> Scope:
        return scope_of(salt, tenant)._replace(adapter=self.adapter.digest if self.adapter else "")

    def hold(self, context: RequestContext) -> None:
        """Keeps this version in service, even if it is being replaced, until the request that chose it has ended."""
        holder = object()
        self.holders.add(holder)
        context.cleanup.callback(self.holders.remove, holder)
        if context.record:
            context.record.model = self.base_name

    def admit(self, context: RequestContext) -> None:
        if not context.in_batch:
            self.allowances.admit(context.caller)
            self.router.admit(context.caller.name)
        elif not self.router.can_generate:
            raise ApiError("No group can generate now.", status=503)

    def reply(self, job: Job, parameters: Parameters, context: RequestContext) -> Reply:
        """Refuses the request or submits it. Closing `context.cleanup` aborts it, if it is still running.

        This never awaits, so no other request can take the place in the queue that this one was admitted to.
        """
        self.admit(context)
        self._check_request(job, parameters)
        reply = Reply(self.router, self._choices(job, parameters, context), context)
        if not context.in_batch:
            self.allowances.track(reply)
        reply.submit()
        return reply

    def resume(self, submit: Submit, options: ParseOptions, context: RequestContext) -> Reply:
        """Returns an unsubmitted reply for a request that another replica admitted. The context may have shrunk."""
        room = self.model.context - len(submit.prompt)
        if room < 1:
            raise ApiError(f"The prompt no longer fits this server's context of {self.model.context}.")
        self.check_tokens(submit.prompt, "input")
        if submit.images and not self.model.vision:
            raise ApiError(self.model.no_vision)
        sampling = dataclasses.replace(submit.sampling, max_tokens=min(submit.sampling.max_tokens, room))
        key = Key(secrets.token_hex(12), 0, 0)  # The router may still hold the old one.
        choice = Choice(dataclasses.replace(submit, key=key, sampling=sampling), self.tokenizer, options)
        return Reply(self.router, [choice], context)

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        vocabulary = self.model.vocabulary
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < vocabulary:
                raise ApiError(f"The token ID {token} is outside the vocabulary of {vocabulary}.", param)

    def _check_request(self, job: Job, parameters: Parameters) -> None:
        check_products(job, parameters)
        self.check_tokens(parameters.logit_bias, "logit_bias")
        self.check_tokens(parameters.stop_token_ids, "stop_token_ids")
        self.check_tokens(job.logprob_tokens, "logprob_token_ids")
        self.check_tokens(job.allowed_tokens, "allowed_token_ids")
        if job.allowed_tokens and job.grammar:
            message = "allowed_token_ids cannot be used with a structured output, or with tools that are enforced."
            raise ApiError(message, "allowed_token_ids")
        if (job.logprobs or 0) > (most := self.settings.max_logprobs):
            raise ApiError(f"{job.logprobs_param} is over this server's {most} (--max-logprobs).", job.logprobs_param)
        edited = edited_tokens(parameters.cache_salt)
        if edited and (job.score_prompt or min(map(len, job.prompts)) < edited):
            message = f"cache_salt names an edited cache: the prompt must begin with its {edited} tokens"
            raise ApiError(f"{message}, and cannot be scored.", "cache_salt")
        if job.images and job.images[0].start < edited:
            raise ApiError(f"cache_salt names an edited cache: its {edited} tokens cannot hold an image.", "cache_salt")

    def _choices(self, job: Job, parameters: Parameters, context: RequestContext) -> list[Choice]:
        options = self._parse_options(job.parsing, parameters)
        tenant = context.caller.name
        priority = BACKGROUND if context.in_batch else parameters.priority
        scope = self.scope(parameters.cache_salt, tenant)
        logit_bias = tuple((parameters.logit_bias | dict.fromkeys(options.banned, BAN)).items())
        batch = secrets.token_hex(12)
        choices = []
        for index, prompt in enumerate(job.prompts):
            with naming_prompt(index, len(job.prompts)):
                self._check_prompt(prompt, job.param)
            name = prompt_name(batch, index)
            sampling = self._sampling(job, parameters, len(prompt), logit_bias)
            first = Submit(
                Key(name, 0, 0),
                prompt,
                sampling,
                arrived=time.time(),
                scope=scope,
                priority=priority,
                tenant=tenant,
                request_id=context.id if self.settings.training_api else "",
                returns=bool(options.tool_format) and not context.in_batch,
                images=job.images,
            )
            for number in range(parameters.n):
                submit = dataclasses.replace(first, key=Key(name, number, 0), generated=[])
                choices.append(Choice(submit, self.tokenizer, options))
        return choices

    def _sampling(
        self, job: Job, parameters: Parameters, prompt_length: int, logit_bias: tuple[tuple[int, float], ...]
    ) -> Sampling:
        max_tokens = self._max_tokens(prompt_length, parameters.max_tokens)
        if parameters.min_tokens > max_tokens:
            raise ApiError(f"min_tokens is over the {max_tokens} tokens that the reply may have.", "min_tokens")
        # A complete grammar allows only EOS, so `ignore_eos` cannot apply.
        ends = () if parameters.ignore_eos and not job.grammar else self.model.end_tokens
        return Sampling(
            seed=self.seeds.getrandbits(63) if parameters.seed is None else parameters.seed,
            max_tokens=max(1, max_tokens),
            min_tokens=parameters.min_tokens,
            logit_bias=logit_bias,
            stop_tokens=frozenset([*ends, *parameters.stop_token_ids]),
            grammar=job.grammar,
            logprobs=job.logprobs,
            score_prompt=job.score_prompt,
            logprob_tokens=job.logprob_tokens,
            processed_logprobs=job.logprobs is not None and self.settings.logprobs_mode == "processed_logprobs",
            allowed_tokens=job.allowed_tokens,
            experts_from=job.experts_from,
            prediction=job.prediction,
            **self.language.defaults | parameters.given,
        )

    def _parse_options(self, options: ParseOptions, parameters: Parameters) -> ParseOptions:
        return dataclasses.replace(
            options,
            stops=[] if options.forced_call else parameters.stop,
            keep_stop=parameters.include_stop_str_in_output,
            hidden=self._hidden_tokens(options, parameters.stop) if parameters.skip_special_tokens else frozenset(),
            prompt_only=parameters.max_tokens == 0,
        )

    def _hidden_tokens(self, options: ParseOptions, stops: list[str]) -> frozenset[int]:
        """Returns the special tokens, except those that a parser must see."""
        markers = list(stops)
        if options.thinking != Thinking.NEVER:
            markers += [options.think_tags.open, options.think_tags.close]
        if options.tool_format:
            markers += options.tool_format.markers
        return self.tokenizer.special - set(map(self.tokenizer.backend.token_to_id, markers))

    def _check_prompt(self, prompt: list[int], param: str) -> None:
        if not prompt:
            raise ApiError("The prompt is empty.", param)
        for flag, limit in {"--max-context": self.model.context, "--cache-tokens": self.router.longest}.items():
            if 0 < limit <= len(prompt):  # The cache has no size until a group has started.
                raise ContextOverflow(len(prompt), limit, param, flag)
        self.check_tokens(prompt, param)

    def _max_tokens(self, prompt_length: int, wanted: int | None) -> int:
        """Clamps `max_tokens`. Agents ask for far more than they expect, so it is only an upper bound."""
        limits = [self.model.context - prompt_length, self.settings.max_output_tokens, wanted]
        return min(limit for limit in limits if limit is not None)


def check_products(job: Job, parameters: Parameters) -> None:
    """Limits the products of fields, which may be far larger than the request though each is within its limit."""
    prompts = len(job.prompts)
    tokens = sum(map(len, job.prompts)) * parameters.n
    scores = tokens * (1 + (job.logprobs or 0)) if job.score_prompt else 0
    products = [
        ("The prompts times n", prompts * parameters.n, MAX_SEQUENCES, job.param),
        ("The prompts' tokens times n", tokens, MAX_CHOICE_TOKENS, job.param),
        ("The prompts times the entries of logit_bias", prompts * len(parameters.logit_bias), MAX_BIASES, "logit_bias"),
        ("The prompts times allowed_token_ids", prompts * len(job.allowed_tokens), MAX_ALLOWED, "allowed_token_ids"),
        ("The prompts times the grammar's bytes", prompts * len(job.grammar or ""), MAX_GRAMMAR_BYTES, job.param),
        ("The log-probabilities of the prompts", scores, MAX_PROMPT_SCORES, "logprobs"),
    ]
    for name, product, limit, param in products:
        if product > limit:
            raise ApiError(f"{name} are over the limit of {limit:,}.", param)
