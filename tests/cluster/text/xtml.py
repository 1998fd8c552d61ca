"""Kimi K3's tokenizer files and its markup, stated apart from the server's own."""

import base64
import json
import shutil

import tiktoken
import tiny

SPECIAL = ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
# Some of these merges span the edge of an attribute's value, where the model has never seen one.
PIECES = [*(bytes([byte]) for byte in range(256)), b'="', b'="-', b'_"', b"me", b"ss", b"<|", b"|>", b"th", b" th"]
ANSWER = "<|close|>think<|sep|><|open|>response<|sep|>"
TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
ENCODING = tiktoken.Encoding(
    "k3",
    pat_str=r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    mergeable_ranks={piece: rank for rank, piece in enumerate(PIECES)},
    special_tokens={name: number for number, name in enumerate(SPECIAL, len(PIECES))},
)


def write_checkpoint(config, folder):
    """All that an ingress reads. The tokenizer's code fails if it runs."""
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('The code ran.')")
    added = {number: {"content": name} for number, name in enumerate(SPECIAL, len(PIECES))}
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": code, "added_tokens_decoder": added}))
    shutil.copy(config, folder)
    end = ENCODING.encode_single_token("<|end_of_msg|>")
    tiny.configure(folder, vocab_size=1024, max_position_embeddings=1 << 16, eos_token_id=end)
    return folder


def tag(name, content, attributes=""):
    return f"<|open|>{name}{attributes}<|sep|>{content}<|close|>{name}<|sep|>"


def message(attributes, content):
    return tag("message", content, f" {attributes}") + "<|end_of_msg|>"


def argument(key, value):
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    key = key.replace("&", "&amp;").replace('"', "&quot;")
    return tag("argument", text, f' key="{key}" type="{TYPES.get(type(value), "null")}"')


def reply(content, *calls):
    """What the model writes in and after its response channel. Each call is a name and arguments."""
    written = [
        tag("call", "".join(argument(*pair) for pair in arguments.items()), f' tool="{name}" index="{index}"')
        for index, (name, arguments) in enumerate(calls, 1)
    ]
    tools = tag("tools", "".join(written)) if calls else ""
    return f"{content}<|close|>response<|sep|>{tools}<|close|>message<|sep|>"
