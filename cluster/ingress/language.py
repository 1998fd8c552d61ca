"""All that the ingress knows of a model: its tokenizer, its chat template and its sampling defaults."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from latentserve.cluster.errors import ContextOverflow
from latentserve.cluster.ingress.images import Images
from latentserve.cluster.ingress.threads import TENANT, without_limit
from latentserve.cluster.parameters import MAX_PROMPT_TOKENS, SamplingValues
from latentserve.cluster.settings import Settings
from latentserve.cluster.text.departure import check_client
from latentserve.cluster.text.grammars.writer import GrammarWriter
from latentserve.cluster.text.template import Template
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.inspection import prepare
from latentserve.workers.protocol.imports import import_transformers_without_torch
from latentserve.workers.protocol.startup import ModelFacts, StartupError
from latentserve.workers.protocol.turn_end import end_of_turn

GRAMMAR_THREADS = 12  # This is well under the size of the default thread pool, which every request needs.
COUNTED_CONTEXTS = 2  # A prompt is counted up to this many contexts, so clients know how much to cut.
T = TypeVar("T")


class Language:
    def __init__(self, settings: Settings, model: ModelFacts | None = None) -> None:
        import_transformers_without_torch()
        self.model = model or prepare(settings.options, weights=False)
        self.tokenizer = Tokenizer(Path(self.model.folder))
        vision = self.model.vision
        self.images = Images(settings, vision, self.tokenizer) if vision else None
        placeholder = vision.placeholder if vision else ""
        self.template = Template(self.tokenizer, settings.chat_template, settings.force_think, placeholder)
        if settings.chat_template and (end := end_of_turn(self.tokenizer.wrapped, settings.chat_template)) is not None:
            self.model = dataclasses.replace(self.model, end_tokens=tuple(sorted({end, *self.model.end_tokens})))
        self.none_forbids_calls = settings.exclude_tools_when_tool_choice_none
        self.grammars = GrammarWriter(self.tokenizer, self.template.switch.tags)
        self.grammar_threads = asyncio.Semaphore(GRAMMAR_THREADS)
        # Each tenant has its own queue for grammars, so that no tenant waits behind all of another's.
        self.grammar_turns: dict[str | None, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(GRAMMAR_THREADS)
        )
        try:
            self.defaults = SamplingValues(**self.model.generation | settings.override_generation_config).given
        except ValidationError as error:
            problem = error.errors()[0]
            message = f"generation_config.json sets {problem['loc'][0]} to {problem['input']!r}: {problem['msg']}."
            raise StartupError(f"{message} Correct it with --override-generation-config.") from error

    @staticmethod
    def depends_on(settings: Settings) -> object:
        for_prompts = settings.chat_template, settings.force_think, settings.exclude_tools_when_tool_choice_none
        for_images = settings.limit_mm_per_prompt, settings.max_image_bytes, settings.max_image_pixels
        return settings.options, *for_prompts, *for_images, settings.override_generation_config

    async def prepare(self, work: Callable[..., T], *arguments: Any, has_grammar: bool) -> T:
        """Calls `work` in a thread. Grammar work is limited, so that other requests still get a thread."""
        if not has_grammar:
            return await asyncio.to_thread(work, *arguments)
        async with self.grammar_turns[TENANT.get()], self.grammar_threads:
            with without_limit():
                return await asyncio.to_thread(work, *arguments)

    def encode(self, text: str, add_special: bool, param: str, whole: bool = False, salt: str = "") -> list[int]:
        """Tokenizes a raw prompt, which with `whole` may be truncated later. This blocks, so call it in a thread."""
        check_client()
        tokens = self.tokenizer.encode(text, add_special, self.most_counted(whole), cache_owner(salt))
        self.check_counted(tokens, whole, param)
        return tokens

    def most_counted(self, whole: bool) -> int:
        return max(MAX_PROMPT_TOKENS if whole else 0, COUNTED_CONTEXTS * self.model.context)

    def check_counted(self, tokens: list[int], whole: bool, param: str) -> None:
        """Refuses a prompt so long that tokenizing stopped before its end."""
        if len(tokens) > (most := self.most_counted(whole)):
            raise ContextOverflow(most, self.model.context, param, exact=False)


def cache_owner(salt: str) -> Hashable:
    """Like pages, the ingress's caches serve one tenant and salt, or a hit's speed would give another's prompt away."""
    tenant = TENANT.get()
    return None if tenant is None else (tenant, salt)
