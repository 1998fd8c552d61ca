"""Chat templates differ in what they support, so each is probed once by rendering sample chats."""

from typing import Any, NamedTuple

from latentserve.cluster.errors import SERVER_FAULTS
from latentserve.cluster.parameters import Json
from latentserve.cluster.text import formats
from latentserve.cluster.text.prompts.chat import Ending, PartsRenderer, Renderer, said
from latentserve.cluster.text.prompts.deepseek_v4 import REMINDER
from latentserve.cluster.text.prompts.parts import IMAGE, text_part

MARK = "qzxjv"  # A sentinel that shows whether a text reaches the prompt.
SAMPLE_ID = "call12345"
SAMPLE_ARGUMENTS = f'{{"key": "{MARK}"}}'
SAMPLE_TOOL = {"type": "function", "function": {"name": "f", "description": MARK, "parameters": {"type": "object"}}}
SAMPLE_FORMAT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"description": MARK}}}


class CallStyle(NamedTuple):
    """How a template takes an assistant's tool calls."""

    string_arguments: bool  # If false, the template takes the arguments as an object.
    with_content: bool  # Whether the same message may have content.

    def call(self, call: Json) -> Json:
        if self.string_arguments:
            return call
        return call | {"function": call["function"] | {"arguments": formats.as_object(call["function"]["arguments"])}}


CALL_STYLES = [CallStyle(True, True), CallStyle(False, True), CallStyle(True, False), CallStyle(False, False)]


class Habits:
    def __init__(self, renderer: Renderer, placeholder: str = "") -> None:
        """`placeholder` is the token that a template writes for an image, if the model takes images."""
        self.renderer = renderer
        if MARK not in self.sample(said("user", MARK)) and MARK in self.sample(said("user", [text_part(MARK)])):
            self.renderer = PartsRenderer(renderer)
        native = formats.detect(renderer.source)
        self.format = native or formats.HERMES
        user = said("user")
        marked = said("user", MARK)
        system = said("system", MARK)
        self.takes_system = MARK in self.sample(system, user)
        # DeepSeek's templates move a late system message to the front, which invalidates the whole cached prefix.
        late = self.sample(said("system"), user, said("assistant", "earlier"), system, user)
        self.takes_late_system = MARK in late.partition("earlier")[2]
        self.takes_second_system = self.sample(system, system, user).count(MARK) == 2
        self.takes_reminders = REMINDER in self.sample(said("latest_reminder"), user)
        self.takes_message_tools = self.takes_reminders and MARK in self.sample(said("developer", tools=[SAMPLE_TOOL]))
        self.between_parts = "\n\n" if native in (formats.DSML_V4, formats.DSML_V4_1) else "\n"
        self.takes_schema = MARK in self.sample(user, response_format=SAMPLE_FORMAT)
        self.takes_any_json = self._heeds(response_format={"type": "json_object"})
        self.takes_tool_choice = self._heeds(tool_choice="none") and self._heeds(tool_choice="required")
        self.takes_repeats = self.sample(marked, marked).count(MARK) == 2
        self.takes_empty_reply = MARK in self.sample(user, said("assistant", ""), marked)
        self.takes_first_reply = MARK in self.sample(said("assistant"), marked)
        self.takes_tools = bool(native) and MARK in self.sample(user, tools=[SAMPLE_TOOL])
        self.takes_thinking_part = self._takes_thinking_part()
        self.call_style = next(filter(self._takes_calls, CALL_STYLES), None) if native else None
        exchange = sample_exchange(self.call_style or CALL_STYLES[0])
        first_round = self.sample(user, *exchange)
        self.id_places = first_round.count(SAMPLE_ID)  # The ID may appear with the call, with its result, or both.
        self.labels_results = self._labels_results(exchange)
        lone_result = [user, exchange[-1]]
        shows_lone_result = bool(self.call_style) and MARK in self.sample(*lone_result)
        ignores_ending = not self._opens_reply(user)  # The template ignores `add_generation_prompt`.
        opens_after_lone_result = ignores_ending or self._opens_reply(*lone_result)
        # An ID that belongs to no call could be the very one that the server gives to another.
        self.takes_lone_result = shows_lone_result and opens_after_lone_result and not self.id_places
        self.opens_after_reply = ignores_ending or self._opens_reply(user, said("assistant"))
        self.takes_user_after_result = bool(self.sample(user, *exchange, user))
        second_round = self.sample(user, *exchange, *exchange)
        self.begins_only_once = self.format is formats.V3 and second_round.count(self.format.begin) == 1
        self.image_roles, self.image_text = self._images(placeholder, exchange) if placeholder else ([], "")
        # A template may put its markers together from pieces, which its source then does not show.
        samples = [self.sample(system, user), self.sample(user, said("assistant"), user), first_round, self.image_text]
        self.structure = "\n".join([renderer.source, *samples, self.sample(user, tools=[SAMPLE_TOOL])])

    def sample(
        self, *messages: Json, tools: list[Any] | None = None, ending: Ending = Ending.NEW_REPLY, **options: Any
    ) -> str:
        """Renders the messages, or returns "" if the template refuses them."""
        try:
            return self.renderer.render(list(messages), tools, ending, options)
        except SERVER_FAULTS:
            raise
        except Exception:
            return ""

    def _images(self, placeholder: str, exchange: list[Json]) -> tuple[list[str], str]:
        """The roles in which the template takes image parts, and what it writes for one, to be used in the others."""
        call, result = exchange
        parts = [text_part(MARK * 2), IMAGE, text_part(MARK * 2)]
        samples = {
            "user": self.sample(said("user", parts)),
            "tool": self.sample(said("user"), call, result | {"content": parts}),
        }
        roles = [role for role, text in samples.items() if placeholder in text and text.count(MARK * 2) == 2]
        written = samples["user"].partition(MARK * 2)[2].partition(MARK * 2)[0]
        return roles, written if placeholder in written else placeholder

    def _heeds(self, **options: Any) -> bool:
        user = said("user")
        return self.sample(user, tools=[SAMPLE_TOOL], **options) not in ("", self.sample(user, tools=[SAMPLE_TOOL]))

    def _opens_reply(self, *messages: Json) -> bool:
        return self.sample(*messages) != self.sample(*messages, ending=Ending.NOTHING)

    def _labels_results(self, exchange: list[Json]) -> bool:
        """Whether the prompt ties a result to its call by an ID. Kimi's template may write the call's ID itself."""
        call, result = exchange
        shows_id = MARK * 2 in self.sample(said("user"), call, result | {"tool_call_id": MARK * 2})
        return bool(self.call_style) and shows_id and (self.id_places > 1 or self.format is formats.KIMI)

    def _takes_calls(self, style: CallStyle) -> bool:
        text = self.sample(said("user"), *sample_exchange(style))
        if self.format.pairs and SAMPLE_ARGUMENTS in text:
            return False  # The template showed the string as it is, and not as keys and values.
        return text.count(MARK) == 2 and f'{MARK}\\"' not in text and f"{MARK}'" not in text

    def _takes_thinking_part(self) -> bool:
        """Whether the template reads reasoning as a part of the content, and only there."""
        as_field = self.sample(said("user"), said("assistant", reasoning_content=MARK))
        as_part = self.sample(said("user"), said("assistant", [{"type": "thinking", "thinking": MARK}]))
        return MARK not in as_field and MARK in as_part and f"{MARK}'" not in as_part


def sample_exchange(style: CallStyle) -> list[Json]:
    call = {"id": SAMPLE_ID, "type": "function", "function": {"name": "f", "arguments": SAMPLE_ARGUMENTS}}
    asked = said("assistant", "text" if style.with_content else None, tool_calls=[style.call(call)])
    return [asked, said("tool", MARK, tool_call_id=SAMPLE_ID)]
