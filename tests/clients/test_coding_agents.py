"""The real coding agents, against a real server whose model follows a script."""

import itertools
import json

import pytest
from scripted import PAGE, calling
from scripted_model import Rule, ScriptedModel

from .coding_agents import User, claude_code, codex, opencode

QUESTION = "What is in the note?"
NOTE = "Seven ripe quinces"
ANSWER = "It is about fruit."
THOUGHT = "The note is in a file, so I shall read it."
READ = "cat note.txt"
PATCH = "*** Begin Patch\n*** Add File: reply.txt\n+Thank you\n*** End Patch\n"
SHELL_CALLS = {
    codex: calling("exec_command", json.dumps({"cmd": READ})),
    claude_code: calling("Bash", json.dumps({"command": READ})),
    opencode: calling("bash", json.dumps({"command": READ, "description": "Read the note"})),
}
HAS_TOOLS = "<|im_start|>tools\n"
# The model has the answer only once the note's text has reached it.
ENDINGS = [Rule(NOTE, "Now I know.", ANSWER), Rule(READ, "No note came.", "The call failed.")]
TITLE = Rule("", "A short one will do.", "The note")


@pytest.fixture(scope="class")
def server(request, tmp_path_factory):
    with ScriptedModel(tmp_path_factory.mktemp("model"), request.cls.model) as server:
        yield server


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    (user.project / "note.txt").write_text(NOTE)
    return user


def read_the_note(agent, user, server, *rules, question=QUESTION):
    """Returns the turn and its prompts, less those on the side, such as for a title."""
    server.follow(*ENDINGS, *rules, Rule(HAS_TOOLS, THOUGHT, SHELL_CALLS[agent]), TITLE)
    turn = agent(user, server, question)
    assert turn.answer == ANSWER, turn.events
    return turn, [prompt for prompt in server.prompts() if HAS_TOOLS in prompt.text]


def assert_each_reuses_the_last(prompts):
    for earlier, later in itertools.pairwise(prompts):
        assert later.text.startswith(earlier.text)
        assert later.cached >= earlier.length - PAGE


class TestUnderItsOwnName:
    model = "some-lab/Some-Model"

    @pytest.mark.parametrize("agent", [codex, claude_code, opencode])
    def test_an_agent_calls_a_tool_gets_its_result_and_reuses_the_prefix(self, agent, user, server):
        turn, [first, second] = read_the_note(agent, user, server)
        assert f"<think>{THOUGHT}</think>" in second.text
        assert_each_reuses_the_last([first, second])
        assert turn.cached == first.cached + second.cached

    @pytest.mark.parametrize("agent", [codex, claude_code])
    def test_a_new_session_reuses_all_that_comes_before_the_question(self, agent, user, server):
        """Codex sends each session's own cache key, and Claude Code a system block that depends on the question."""
        question = "Tell me, please, what somebody wrote there."
        _, [earlier, _] = read_the_note(agent, user, server)
        _, [later, _] = read_the_note(agent, user, server, question=question)
        shared = later.text.partition(question)[0]
        assert earlier.text.startswith(shared)
        assert later.cached >= server.request("/tokenize", {"prompt": shared})[1]["count"] - PAGE


class TestUnderAGptName:
    model = "gpt-5.5"

    def test_codex_reads_a_patch_that_follows_its_grammar(self, user, server):
        """By default it may write nothing, so it declines the patch and says so to the model."""
        patch = Rule(HAS_TOOLS, "I shall reply first.", calling("apply_patch", json.dumps({"input": PATCH})))
        read = Rule("+Thank you", THOUGHT, SHELL_CALLS[codex])
        turn, prompts = read_the_note(codex, user, server, read, patch)
        [change] = [item for item in turn.events if item["type"] == "file_change"]
        assert change["changes"] == [{"path": str(user.project / "reply.txt"), "kind": "add"}]
        assert len(prompts) == 3
        assert_each_reuses_the_last(prompts)
