"""Turns a stored conversation into a job: its history is truncated to fit, and then prepared like a chat."""

import asyncio
import bisect
import contextlib
import itertools
import zlib
from dataclasses import dataclass

from latentserve.cluster.api.chat.media import load_images
from latentserve.cluster.api.chat.messages import Message
from latentserve.cluster.api.chat.prompting import as_chat, count_prompt, prepare_chat, prompt_fits
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.errors import ContextOverflow, TooManyImages
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.database import TenantStore

DEFAULT_REPLY_ROOM = 4096  # Tokens that truncation leaves for a reply with no limit.


@dataclass(frozen=True, slots=True)
class Turn:
    """What a reply is asked for with. `fields` and `history` are as for chat."""

    fields: Json
    instructions: str
    history: list[Json]
    truncate: bool
    new_messages: int = 1  # The history's other messages come from the store.


async def prepare_turn(
    generator: Generator, turn: Turn, store: TenantStore, max_prompt_tokens: int | None = None
) -> tuple[Job, ChatRequest]:
    language = generator.language
    request = await load_request(generator, turn, store)

    async def prepare() -> Job:
        return await language.prepare(prepare_chat, language, request, has_grammar=request.has_grammar)

    if turn.truncate:
        room = prompt_room(generator, request.max_tokens)
        room = min(room, max_prompt_tokens or room)
        with contextlib.suppress(ContextOverflow, TooManyImages):  # Most histories fit, and are rendered only once.
            job = await prepare()
            if len(job.prompts[0]) <= room:
                return job, request
        request.messages = await asyncio.to_thread(cut_to_fit, generator, request, room)
    return await prepare(), request


async def count_turn(generator: Generator, turn: Turn, store: TenantStore) -> int:
    """The tokens of the prompt that `prepare_turn` would make, even if the context is too short for it."""
    request = await load_request(generator, turn, store)
    if turn.truncate:
        room = prompt_room(generator, request.max_tokens)
        request.messages = await asyncio.to_thread(cut_to_fit, generator, request, room)
    return await asyncio.to_thread(count_prompt, generator.language, request)


async def load_request(generator: Generator, turn: Turn, store: TenantStore) -> ChatRequest:
    request = await asyncio.to_thread(as_chat_request, turn.fields, turn.instructions, turn.history)
    await load_images(generator, request, store, len(request.messages) - turn.new_messages, turn.truncate)
    return request


def as_chat_request(fields: Json, instructions: str, history: list[Json]) -> ChatRequest:
    messages = history or [{"role": "user"}]
    if instructions:
        messages = [{"role": "system", "content": instructions}, *messages]
    return as_chat(fields, messages)


def prompt_room(generator: Generator, max_tokens: int | None) -> int:
    context = min(generator.model.context, generator.router.longest or generator.model.context)
    if max_tokens:
        return context - min(max_tokens, context // 2)
    return context - min(DEFAULT_REPLY_ROOM, context // 4)


def cut_to_fit(generator: Generator, request: ChatRequest, room: int) -> list[Message]:
    """Drops old messages to fit `room`. The opening instructions stay, and the rest begins with a user's message."""
    messages = request.messages
    head = list(itertools.takewhile(lambda message: message.role in ("system", "developer"), messages))
    later_users = [at for at in range(len(head) + 1, len(messages)) if messages[at].role == "user"]
    cuts = [len(head), *later_users]

    def fits(cut: int) -> bool:
        shortened = request.model_copy(update={"messages": head + messages[cut:]})
        return prompt_fits(generator.language, shortened, room)

    if fits(cuts[0]):
        return messages
    fitting = cuts[bisect.bisect_left(cuts, True, key=fits) :] or cuts[-1:]
    # A cut that moved with every turn would always miss the prefix cache. The message with the lowest hash is stable.
    earliest = fitting[: len(fitting) // 4 + 1]
    cut = min(earliest, key=lambda at: checksum(messages[at]))
    return head + messages[cut:]


def checksum(message: Message) -> int:
    """The images' sizes tell apart messages that have no text of their own."""
    return zlib.crc32(message.content.encode(), sum(len(image.data or b"") for image in message.images))
