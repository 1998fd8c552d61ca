"""Renders messages into a prompt with the model's chat template."""

import dataclasses
import functools
import secrets

from latentserve.cluster.errors import SERVER_FAULTS, ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.text import formats
from latentserve.cluster.text.prompts import rounds, tool_lists, turns, typescript
from latentserve.cluster.text.prompts.chat import Chat, Ending, Renderer, said
from latentserve.cluster.text.prompts.client_text import ChatQuoter
from latentserve.cluster.text.prompts.deepseek_v4 import V4JulyRenderer, V4Renderer, V4Template, V41Renderer
from latentserve.cluster.text.prompts.deepseek_v32 import V32Renderer
from latentserve.cluster.text.prompts.encoding import PromptEncoder, control_tokens
from latentserve.cluster.text.prompts.habits import MARK, Habits
from latentserve.cluster.text.prompts.jinja import JinjaRenderer
from latentserve.cluster.text.prompts.kimi_k3 import K3Renderer
from latentserve.cluster.text.prompts.prefixes import ReasonedPrefix, reasoned_prefix
from latentserve.cluster.text.prompts.quoting import new_seam
from latentserve.cluster.text.reasoning import Thinking
from latentserve.cluster.text.thinking import ThinkingSwitch
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.cluster.text.xtml_markup import with_values_apart
from latentserve.workers.protocol.startup import StartupError

DECLARED_TOOLS = "tools_ts_str"  # The variable in which Kimi K2.5's template takes its tools.
# The renderers for checkpoints that define their prompt in a script. The first that `serves` a tokenizer is used.
BUILT_IN = (K3Renderer, V41Renderer, V4JulyRenderer, V4Renderer, V32Renderer)


class Template:
    def __init__(
        self, tokenizer: Tokenizer, source: str | None = None, force_think: bool = False, placeholder: str = ""
    ) -> None:
        self.habits = Habits(choose_renderer(tokenizer, source), placeholder)
        self.renderer = self.habits.renderer
        if source and MARK not in self.habits.sample(said("user", MARK)):
            raise StartupError("The template of --chat-template fails, or leaves out a user's message.")
        self.format = self.habits.format
        sample = functools.partial(self.habits.sample, said("user"))
        self.switch = ThinkingSwitch(self.renderer.source, sample, force_think)
        reply_markers = [*self.format.markers, self.switch.tags.open, self.switch.tags.close]
        controls = control_tokens(tokenizer, "\n".join([self.habits.structure, *reply_markers, rounds.RESULT_AS_TEXT]))
        seam = new_seam()
        self.quoter = ChatQuoter(self.habits, controls, reply_markers, seam)
        self.encoder = PromptEncoder(
            tokenizer, controls, seam, with_values_apart if self.format is formats.K3 else None
        )

    def render(self, chat: Chat) -> tuple[str, Thinking]:
        """Returns the prompt, which only `encoder` may tokenize, and whether it leaves a think block open."""
        if not self.renderer.source:
            raise ApiError("This model has no chat template; start the server with --chat-template.", "messages")
        if taken := self.renderer.reserved & chat.options.keys():
            raise ApiError(f"chat_template_kwargs cannot set {taken.pop()!r}.", "chat_template_kwargs")
        options = self._declared_tools(chat.tools)
        chat = self.quoter.quote_chat(dataclasses.replace(chat, options=chat.options | options))
        if chat.ending is Ending.CONTINUE:
            return self._continue(chat)
        text = self._render_chat(chat)
        if chat.ending is Ending.NEW_REPLY:
            return self.switch.open_reply(text, chat.reasoning)
        return text, self._thinking_after(text, "")

    def _declared_tools(self, tools: list[Json]) -> Json:
        if not (tools and self.habits.takes_tools and DECLARED_TOOLS in self.renderer.source):
            return {}
        return {DECLARED_TOOLS: typescript.declare(tool_lists.with_sorted_keys(tools))}

    def _continue(self, chat: Chat) -> tuple[str, Thinking]:
        """Continues the last message. Its text bypasses the template, which would trim it and alter its reasoning."""
        *earlier, last = chat.messages
        prefix = reasoned_prefix(last, self.switch) if last["role"] == "assistant" else None
        if prefix and (earlier or last["content"]):
            return self._continue_reasoning(chat, earlier or [said("user", "")], prefix)
        stand_in = secrets.token_hex()
        head, mark, begun = last["content"].rpartition(chat.images.mark)  # Only the template can write an image.
        last = last | {"content": head + mark + stand_in}
        before, _, after = self._render_chat(dataclasses.replace(chat, messages=[*earlier, last])).rpartition(stand_in)
        return before + begun + after, self._thinking_after(before, begun)

    def _continue_reasoning(self, chat: Chat, earlier: list[Json], prefix: ReasonedPrefix) -> tuple[str, Thinking]:
        tags = self.switch.tags
        is_closed = tags.close in prefix.text
        skips_reasoning = prefix.text.lstrip().startswith(tags.close)
        wish = chat.reasoning._replace(enabled=not skips_reasoning)
        start = self._render_chat(dataclasses.replace(chat, messages=earlier, reasoning=wish, ending=Ending.NEW_REPLY))
        if prefix.has_open_tag:
            start = self.switch.without_block(start) + tags.open
        elif skips_reasoning and start.rstrip().endswith(tags.close):
            start = start.rstrip().removesuffix(tags.close)
        else:
            start = self.switch.opened(
                start if start.rstrip().endswith(tags.open) else self.switch.without_block(start)
            )
        if not prefix.answer:
            return start + prefix.text, Thinking.NEVER if is_closed else Thinking.OPENED
        closing = "" if is_closed else self.switch.closed(start).removeprefix(start)
        return start + prefix.text + closing + prefix.answer, Thinking.NEVER

    def _thinking_after(self, rendered: str, begun: str) -> Thinking:
        tags = self.switch.tags
        is_opened = rendered.rstrip().endswith(tags.open) and tags.close not in begun
        if is_opened or begun.rfind(tags.open) > begun.rfind(tags.close):
            return Thinking.OPENED
        return Thinking.MAYBE if self.switch.may_think and not begun else Thinking.NEVER

    def _render_chat(self, chat: Chat) -> str:
        messages = self._history(chat)
        if chat.images.count:
            roles, image_text = self.habits.image_roles, self.habits.image_text
            messages = [chat.images.with_images(message, roles, image_text) for message in messages]
        tools = chat.tools if chat.tools and self.habits.takes_tools else None
        if tools and self.format is formats.KIMI:
            tools = tool_lists.with_sorted_keys(tools)
        options = self.switch.options(chat.reasoning) | chat.options
        options = {name: self.quoter.quote(value) for name, value in options.items()}
        try:
            text = self.renderer.render(messages, tools, chat.ending, options)
        except (ApiError, *SERVER_FAULTS):
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            reason = str(error).replace(self.encoder.seam, "")
            raise ApiError(f"The model's chat template refused these messages: {reason}", "messages") from error
        return rounds.with_results_begun(text) if self.habits.begins_only_once else text

    def _history(self, chat: Chat) -> list[Json]:
        messages = chat.messages
        notes = chat.notes
        if chat.tools and not self.habits.takes_tools:
            notes = tool_lists.with_tool_list(notes, chat.tools, self.format, messages[0]["role"] == "system")
        messages = turns.with_notes(messages, notes, after_all=bool(chat.tools) and self.format is formats.V3_1)
        messages = rounds.with_rounds(messages, self.habits, chat.ending)
        if (
            chat.ending is Ending.NEW_REPLY
            and messages[-1]["role"] == "assistant"
            and not self.habits.opens_after_reply
        ):
            messages.append(said("user", ""))
        # Results written as text are user turns. If the note came before them, small models would call the tool again.
        return turns.with_accepted_turns(turns.with_last_note(messages, chat.last_note), self.habits)


def choose_renderer(tokenizer: Tokenizer, source: str | None) -> Renderer:
    if not source and not tokenizer.wrapped.chat_template:
        for renderer in BUILT_IN:
            if renderer.serves(tokenizer):
                return renderer()
    template = JinjaRenderer(tokenizer, source)
    is_v4 = formats.detect(template.source) in (formats.DSML_V4, formats.DSML_V4_1)
    return V4Template(tokenizer, source) if is_v4 else template
