"""Turns a chat request into a job. Every other protocol's conversations pass through here too."""

import dataclasses
import json

from latentserve.cluster.api.chat.best_effort import write_best_effort
from latentserve.cluster.api.chat.images import check_images, check_new_images, read_pictures
from latentserve.cluster.api.chat.reply_form import parse_options, write_grammar
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.api.chat.tools import callable_tools, forces_call
from latentserve.cluster.api.refusals import validated
from latentserve.cluster.errors import ApiError, ContextOverflow, TooManyImages
from latentserve.cluster.ingress.generation import Job
from latentserve.cluster.ingress.images import Prompt
from latentserve.cluster.ingress.language import Language, cache_owner
from latentserve.cluster.parameters import Json
from latentserve.cluster.text.departure import check_client
from latentserve.cluster.text.prompts.chat import Chat, Ending, said
from latentserve.cluster.text.prompts.habits import Habits
from latentserve.cluster.text.prompts.parts import StandIns
from latentserve.cluster.text.reasoning import Thinking

VERBOSITY = {"low": "Keep your answers short.", "high": "Give long and thorough answers."}
SCHEMA_NOTE = "Write your answer as JSON that fits this schema:\n\n{schema}"
MAX_COUNTED_TOKENS = 1 << 20
SCHEMA_SHARE = 4  # A schema that is shown takes up to a quarter of the context.


def prepare_chat(language: Language, request: ChatRequest) -> Job:
    """Renders and tokenizes the chat, and builds its grammar. This blocks, so call it in a thread."""
    check_request(request)
    tools = callable_tools(request.all_tools, request.tool_choice)
    check_images(language, request)
    whole, thinking = chat_prompt(language, request, language.most_counted(request.truncates))
    language.check_counted(whole.tokens, request.truncates, "messages")
    if leaves_calls_as_text(language, request):
        request = request.model_copy(update={"tool_choice": "auto", "tools": []})
    prompt = request.truncated(whole, language.model.context)
    if thinking is Thinking.OPENED and request.truncation_side == "right" and len(prompt.tokens) < len(whole.tokens):
        thinking = Thinking.MAYBE  # Truncation removed the opening think tag.
    parsing = parse_options(language, request, tools, thinking)
    grammar = write_best_effort(lambda held: write_grammar(language, request, held, parsing), tools)
    job = request.job([prompt.tokens], "messages", request.top_logprobs if request.logprobs else None, "top_logprobs")
    prediction = predicted_tokens(language, request.prediction)
    return dataclasses.replace(job, grammar=grammar, parsing=parsing, prediction=prediction, images=prompt.images)


def predicted_tokens(language: Language, text: str) -> tuple[int, ...]:
    """Tokenizes a predicted output, up to the context length, since no reply is longer."""
    most = language.model.context
    return tuple(language.tokenizer.encode(text, add_special=False, stop_after=most)[:most]) if text else ()


def count_prompt(language: Language, request: ChatRequest) -> int:
    """Counts the prompt's tokens, even beyond the context, since that is why clients count. Call it in a thread."""
    tokens = len(chat_prompt(language, request, MAX_COUNTED_TOKENS)[0].tokens)
    if tokens > MAX_COUNTED_TOKENS:
        raise ContextOverflow(MAX_COUNTED_TOKENS, language.model.context, "messages", exact=False)
    return tokens


def prompt_fits(language: Language, request: ChatRequest, room: int) -> bool:
    """Whether the prompt is within `room` tokens, and within the limits on images. Call it in a thread."""
    try:
        check_images(language, request)
        return len(chat_prompt(language, request, room)[0].tokens) <= room
    except TooManyImages:
        return False


def as_chat(fields: Json, messages: list[Json]) -> ChatRequest:
    """Validates the chat request that another protocol's request was translated to."""
    return validated(ChatRequest, fields | {"messages": messages})


def check_request(request: ChatRequest) -> None:
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    has_form = request.is_constrained or forces_call(request.tool_choice)
    if has_form and request.has_prefix and request.messages[-1].content:
        message = "A reply that is held to a form or a forced call starts at its beginning, so it cannot have a prefix."
        raise ApiError(message, "messages")


def leaves_calls_as_text(language: Language, request: ChatRequest) -> bool:
    """Whether `tool_choice: none` has vLLM's meaning, which trainers use to get calls that they parse themselves."""
    return request.tool_choice == "none" and not language.none_forbids_calls


def chat_prompt(
    language: Language, request: ChatRequest, stop_after: int, add_special: bool = False
) -> tuple[Prompt, Thinking]:
    """Renders and tokenizes the chat with its images. A prompt of more than `stop_after` tokens may be partial."""
    check_new_images(language, request)
    chat = build_chat(language, request)
    text, thinking = language.template.render(chat)
    check_client()
    owner = cache_owner(request.cache_salt)
    tokens = language.template.encoder.encode(text, add_special, stop_after, owner)
    if not (language.images and chat.images.order):
        return Prompt(tokens), thinking
    pictures = read_pictures(language.images, request.images, chat.images.order, owner)
    return language.images.expand(tokens, pictures, len(chat.images.order), stop_after), thinking


def build_chat(language: Language, request: ChatRequest) -> Chat:
    if leaves_calls_as_text(language, request):
        request = request.model_copy(update={"tool_choice": "auto"})
    stand_ins = StandIns()
    messages, ending = messages_and_ending(language.template.habits, request, stand_ins)
    chat = Chat(
        messages=messages,
        notes=[VERBOSITY[request.verbosity]] if request.verbosity in VERBOSITY else [],
        options=request.template_options(),
        reasoning=request.reasoning_wish(),
        ending=ending,
        images=stand_ins,
    )
    show_tools(language, request, chat)
    show_schema(language, request, chat)
    return chat


def shown_message(habits: Habits, request: ChatRequest, index: int, stand_ins: StandIns) -> Json:
    """Returns a message for the template, with the fields that only DeepSeek V4's prompts have a place for."""
    message = request.messages[index]
    shown = message.for_template(habits.between_parts, stand_ins if habits.image_text else None)
    if message.role == "latest_reminder" and not habits.takes_reminders:
        raise ApiError("This model has no latest_reminder role; use system.", f"messages.{index}.role")
    if message.tools and not (habits.takes_message_tools and message.role in ("system", "developer")):
        raise ApiError("tools is not supported on this message; use the request's tools.", f"messages.{index}.tools")
    if message.tools and request.tool_choice != "none":
        shown["tools"] = [tool.definition.for_template() for tool in message.tools]
    if message.task and habits.takes_reminders:
        shown["task"] = str(message.task)
    return shown


def messages_and_ending(habits: Habits, request: ChatRequest, stand_ins: StandIns) -> tuple[list[Json], Ending]:
    messages = [shown_message(habits, request, index, stand_ins) for index in range(len(request.messages))]
    *earlier, last = messages
    if request.has_prefix and "tool_calls" in last:
        raise ApiError("A message with tool calls cannot be a prefix: only text can be continued.", "messages")
    if request.has_prefix and earlier and last == said("assistant", ""):
        return earlier, Ending.NEW_REPLY  # Only a new reply gets the template's think block.
    if request.continues:
        return messages, Ending.CONTINUE
    return messages, Ending.NEW_REPLY if request.add_generation_prompt else Ending.NOTHING


def show_tools(language: Language, request: ChatRequest, chat: Chat) -> None:
    """Lists the tools. If calls are forbidden and the template cannot say so, the model is not shown any."""
    takes_choice = language.template.habits.takes_tool_choice
    if takes_choice or request.tool_choice != "none":
        chat.tools = [tool.definition.for_template() for tool in request.tools]
    if takes_choice and chat.tools and (request.tool_choice == "none" or forces_call(request.tool_choice)):
        chat.options["tool_choice"] = "none" if request.tool_choice == "none" else "required"


def show_schema(language: Language, request: ChatRequest, chat: Chat) -> None:
    """Adds the schema to the prompt. A grammar does not tell the model what the fields mean, or that JSON is wanted."""
    schema = request.answer_schema()
    if schema is None:
        if request.response_format.type == "json_object" and language.template.habits.takes_any_json:
            chat.options["response_format"] = {"type": "json_object"}
        return
    text = json.dumps(schema, ensure_ascii=False)
    room = language.model.context // SCHEMA_SHARE
    if len(language.tokenizer.encode(text, add_special=False, stop_after=room)) > room:
        return
    if language.template.habits.takes_schema:
        chat.options["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    else:
        chat.last_note = SCHEMA_NOTE.format(schema=text)
