"""The program that tries grammars for an ingress. A compile cannot be interrupted, so each has a process to itself.

It reads the tokenizer once, and forks for each socket that is passed to it on its standard input. The fork reads a line
with a grammar, and answers with a line that says what is wrong, if anything. Closing the socket ends it.
"""

import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
from llguidance import LLTokenizer

from latentserve.workers.protocol.grammar_limits import explain, new_matcher, too_complex
from latentserve.workers.protocol.startup import STACK_BYTES

MAX_SECONDS = 2  # This is CPU time, so that a busy machine refuses no more grammars than an idle one.
MAX_MEMORY = 128 << 20
WATCH_SECONDS = 0.01
NICENESS = 5


def main(tokenizer: Path) -> None:
    tokens = LLTokenizer(tokenizer.read_text(encoding="utf-8"))
    threading.stack_size(STACK_BYTES)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # This process exits with its ingress.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the forks.
    ingress = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(ingress, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller:
            if os.fork() == 0:
                try:
                    ingress.close()
                    answer(caller, tokens)
                finally:
                    os._exit(0)


def answer(caller: socket.socket, tokens: LLTokenizer) -> None:
    os.nice(NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (2 * MAX_SECONDS, 2 * MAX_SECONDS))  # In case the watchdog is starved.
    caller.setblocking(True)
    caller.sendall(b"\n")  # From here on, a missing answer is blamed on the grammar.
    grammar = caller.makefile(encoding="utf-8").readline()
    caller.sendall(f"{fault_of(grammar, tokens, caller)}\n".encode())


def fault_of(grammar: str, tokens: LLTokenizer, caller: socket.socket) -> str:
    process = psutil.Process()
    memory = process.memory_info().rss
    errors: list[str] = []
    compiling = threading.Thread(target=lambda: errors.append(new_matcher(tokens, grammar).get_error()))
    compiling.start()
    while compiling.is_alive():
        if select.select([caller], [], [], 0)[0]:
            return "its client has left."
        if time.process_time() > MAX_SECONDS:
            return too_complex(f"compiling it takes longer than the limit of {MAX_SECONDS} s")
        if process.memory_info().rss - memory > MAX_MEMORY:
            return too_complex(f"compiling it takes more memory than the limit of {MAX_MEMORY >> 20} MiB")
        compiling.join(WATCH_SECONDS)
    return explain(errors[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
