"""`latentserve chat` against the real app: in this process for piped input, and as a process on a real pty."""

import contextlib
import os
import re
import select
import subprocess
import sys
import termios

import pytest
from scripted import THINKER, ScriptedServer
from servers import COMMAND, wait_for
from typer.testing import CliRunner

from latentserve.cluster.cli.commands import cli
from latentserve.cluster.settings import Settings

UP, ALT_ENTER, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b\r", "\x03", "\x04", "\x12"
PASTE_MODE = "\x1b[?2004h"  # The editor turns on bracketed paste whenever it starts to read.


@pytest.fixture(scope="module")
def shared(checkpoint, tmp_path_factory):
    model = {"model": str(checkpoint("demo")), "served_model_name": "model", "chat_template": THINKER}
    server = ScriptedServer(Settings(data_dir=str(tmp_path_factory.mktemp("store")), **model))
    yield server
    server.stop()


@pytest.fixture
def scripted(shared):
    shared.reset()
    return shared


def turns(server):
    """The roles and texts in the latest prompt."""
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", server.prompt, re.DOTALL)


def piped(server, lines, *flags):
    return CliRunner().invoke(cli, ["chat", server.url, *flags], input=lines, catch_exceptions=False)


def test_each_piped_line_is_a_turn_and_only_the_replies_are_printed(scripted):
    scripted.say("One.", "\tTwo [b]:smile:", "Three.")
    done = piped(scripted, b"\xef\xbb\xbfa\r\n\r\n  caf\xe9 \r\n/tmp is full", "--system", "Be brief.")
    assert (done.exit_code, done.stdout, done.stderr) == (0, "One.\n\tTwo [b]:smile:\nThree.\n", "")
    roles, texts = zip(*turns(scripted), strict=True)
    assert roles == ("system", "user", "assistant", "user", "assistant", "user")
    assert texts == ("Be brief.", "a", "One.", "caf\ufffd", "\tTwo [b]:smile:", "/tmp is full")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("a\n/clear\nb", ["old", "b"]),
        ("a\n/SYSTEM  new one\nb", ["new one", "a", "Yes.", "b"]),
        ("/system\n/help\na\n/exit\nb", ["old", "a"]),
        ("/system -\na", ["a"]),
        (" /clear\n/clear the table", ["old", "/clear", "Yes.", "/clear the table"]),
    ],
)
def test_commands_decide_what_the_model_sees(scripted, lines, expected):
    assert set(piped(scripted, lines, "--system=old").stdout.splitlines()) == {"Yes."}
    assert [text for _, text in turns(scripted)] == expected


def test_sampling_flags_reach_the_engine_and_the_others_keep_the_servers_defaults(scripted):
    given = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.25, "repetition_penalty": 1.5}
    given |= {"presence_penalty": -1, "frequency_penalty": 0.125, "max_tokens": 9, "seed": 0}
    for fields in (given, {"temperature": 0, "seed": 3}):
        scripted.client.post("/chat/completions", cast_to=object, body=asking("a") | fields)
        piped(scripted, "a", *(f"--{name.replace('_', '-')}={value}" for name, value in fields.items()))
        direct, by_flags = scripted.router.submits[-2:]
        assert by_flags.sampling == direct.sampling


def asking(text):
    return {"model": "model", "messages": [{"role": "user", "content": text}]}


def test_a_reply_ends_at_a_stop_and_says_when_it_was_cut_short(scripted):
    scripted.say("a;b", "c!d", "word " * 50)
    done = piped(scripted, "1\n2\n3", "--stop=;", "--stop=!", "--max-tokens=8")
    assert done.stdout.startswith("a\nc\nword") and done.stderr.count("--max-tokens") == 1


@pytest.mark.parametrize("flag", ["--top-p=2", "--temperature=nan", "--max-tokens=0"])
def test_a_bad_sampling_flag_is_refused_by_name_before_the_chat(scripted, flag):
    done = piped(scripted, "a", flag)
    assert done.exit_code == 2 and flag.split("=")[0] in done.stderr and not scripted.router.submits


def test_a_turn_that_fails_is_reported_and_left_out(scripted):
    scripted.say("One.", RuntimeError("The engine broke."))
    done = piped(scripted, f"a\nb\n{'long ' * scripted.router.longest}\nc")
    assert "The engine broke." in done.stdout and "--max-context" in done.stdout and "/clear" in done.stderr
    assert [text for _, text in turns(scripted)] == ["a", "One.", "c"]


class Terminal:
    """The command with a pty as its controlling terminal, so that Ctrl-C is a key and the kernel sends the signal."""

    def __init__(self, arguments, state, stdout=None):
        self.pty, other_end = os.openpty()
        termios.tcsetwinsize(self.pty, (24, 120))
        environment = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(state), "PROMPT_TOOLKIT_NO_CPR": "1"}
        command = ["setsid", "--ctty", "env", "--default-signal=INT", COMMAND, "chat", *arguments]
        streams = {"stdin": other_end, "stdout": stdout or other_end, "stderr": stdout or other_end}
        self.process = subprocess.Popen(command, env=environment, **streams)
        os.close(other_end)
        self.unread = b""

    def until(self, text):
        """Returns what is printed before `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.pty], [], [], 60)[0], self.unread
            self.unread += os.read(self.pty, 65536)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def press(self, keys):
        os.write(self.pty, keys.encode(errors="surrogateescape"))

    def enter(self, keys):
        """Returns what is printed before the next prompt."""
        self.press(keys)
        return self.until(PASTE_MODE)

    def recall(self, keys, text):
        """The history is loaded once the prompt has been drawn, which an echoed key proves."""
        self.press("~")
        self.until("~")
        self.press("\x7f" + keys)
        self.until(text)


@pytest.fixture
def terminal(scripted, tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(*flags):
            started = Terminal([scripted.url, *flags], tmp_path)
            cleanup.callback(os.close, started.pty)
            cleanup.enter_context(started.process)
            cleanup.callback(started.process.kill)
            started.greeting = started.until(PASTE_MODE)
            return started

        yield start


def test_a_terminal_edits_several_lines_and_recalls_them_in_a_later_chat(scripted, terminal, tmp_path):
    chat = terminal()
    assert "Talking to model" in chat.greeting and "/system TEXT" in chat.enter("/help\r")
    assert "not a command" in chat.enter("/sytem x\r") and not scripted.router.submits
    for keys, message in [
        (f"one{ALT_ENTER}two\\\rthree\r", "one\ntwo\nthree"),
        ("\x1b[200~  if x:\r\n\t/clear\r\n\x1b[201~\r", "  if x:\n\t/clear"),
        ("caf\udce9 noir\r", "caf\ufffd noir"),
        ("/etc/hosts?\r", "/etc/hosts?"),
    ]:
        assert "Yes." in chat.enter(keys) and turns(scripted)[-1] == ("user", message)
    chat.press(CTRL_D)
    assert chat.process.wait(60) == 0
    saved = tmp_path / "latentserve/chat_history"
    assert saved.stat().st_mode & 0o777 == 0o600

    later = terminal()
    assert str(saved) in chat.greeting and str(saved) not in later.greeting
    later.recall(UP, "/etc/hosts?")
    later.enter("\r")
    later.recall(f"{CTRL_R}thr", "two")
    later.enter("\r\r")
    assert [text for _, text in turns(scripted)] == ["/etc/hosts?", "Yes.", "one\ntwo\nthree"]


def test_ctrl_c_stops_a_reply_or_a_line_and_no_reply_drives_the_terminal(scripted, terminal, tmp_path, monkeypatch):
    chat = terminal("--no-history")
    codes = "\x1b]0;title\x07\x1b[2J\x9b2J\r\x08"
    scripted.say(f"<think>hm{codes}</think>so{codes}", RuntimeError(f"no{codes}"))
    shown = chat.enter("a\r") + chat.enter("b\r")
    assert not re.search("\x1b]|\x1b\\[2J|[\x07\x9b]", shown)
    escaped = r"\x1b]0;title\x07\x1b[2J\x9b2J\r\x08"
    text = re.sub("\x1b\\[\\d+m", "", shown)
    assert f"hm{escaped}\r\nso{escaped}" in text and f"no{escaped}" in text
    chat.enter("/clear\r")

    outputs = scripted.router._outputs
    for reply, printed in [("<think>Z</think>", "Z"), ("Q", "Q")]:
        with monkeypatch.context() as patch:  # The engine never finishes this reply.
            patch.setattr(scripted.router, "_outputs", lambda *both: [o._replace(finish=None) for o in outputs(*both)])
            scripted.say(reply)
            chat.press("go\r")
            chat.until(printed)
            assert scripted.submit.key in scripted.router.running
            chat.enter(CTRL_C)
            wait_for(lambda: scripted.submit.key not in scripted.router.running, pause=0.01)
    assert "Ctrl-D leaves" in chat.enter(f"never mind{CTRL_C}")
    chat.enter("next\r")
    assert [text for _, text in turns(scripted)] == ["go", "Q", "next"]
    chat.press("/ex\t")
    chat.until("it")
    chat.press("\r")
    assert chat.process.wait(60) == 0 and not list(tmp_path.iterdir())


def test_a_history_that_cannot_be_opened_does_not_stop_the_chat(terminal, tmp_path):
    (tmp_path / "latentserve").write_text("A file is in the way.")
    chat = terminal()
    assert "history is not saved" in chat.greeting and "Yes." in chat.enter("a\r")


def test_typing_with_the_output_piped_gives_plain_prompts_in_order_with_the_replies(scripted, tmp_path):
    scripted.say("One.", "Two.")
    chat = Terminal([scripted.url], tmp_path, stdout=subprocess.PIPE)
    with chat.process, open(chat.pty):
        chat.press(f"a\rb\r{CTRL_D}")
        assert chat.process.communicate(timeout=60)[0] == b"> One.\n> Two.\n> "


def test_the_other_commands_do_not_import_the_line_editor():
    code = "import sys, latentserve.cluster.cli.commands; sys.exit('prompt_toolkit' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
