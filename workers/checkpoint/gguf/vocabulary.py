"""A GGUF file's tokenizer, chat templates, end tokens and sampling defaults, as the ingress takes them."""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from latentserve.kernels.folders import cache_folder
from latentserve.workers.checkpoint.gguf.metadata import Metadata, shown
from latentserve.workers.checkpoint.gguf.splitting import SPLITTINGS, Splitting
from latentserve.workers.protocol.startup import StartupError

VERSION = 1  # A change to what is written needs a new one.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
SPACE = "\u2581"  # As SentencePiece writes it.
LONGEST_MERGED = 1024  # Characters. Finding a token's merges takes a time that grows with the square of this.
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# generation_config.json does not reach the file, so llama.cpp knows the other end tokens by name.
ENDS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>",
    "</s>", "<eos>", "<EOT>", f"{SPACE}<EOT>", "[EOT]", "[EOS]", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
}  # fmt: skip
SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


class Vocabulary:
    def __init__(self, metadata: Metadata, rows: int) -> None:
        """`rows` are the embedding's."""
        self.metadata = metadata
        self.keys = keys = metadata.under("tokenizer.ggml")
        self.splitting = splitting_of(keys)
        self.tokens = keys.texts("tokens")
        if not 0 < len(self.tokens) <= rows:
            raise StartupError(f"{keys.file} has {len(self.tokens):,} tokens for an embedding of {rows:,} rows.")
        self.kinds = keys.numbers("token_type", len(self.tokens), NORMAL)
        self.added = [number for number, kind in enumerate(self.kinds) if kind in (UNKNOWN, CONTROL, USER_DEFINED)]

    def end_tokens(self) -> set[int]:
        declared = [self._named(role) for role in ("eos", "eot", "eom")]
        by_name = {number for number in self.added if self.tokens[number] in ENDS}
        return by_name | {number for number in declared if number is not None}

    def folder(self) -> Path:
        """It holds a tokenizer.json and its config, which are written once."""
        own = {key: value for key, value in self.metadata.values.items() if key.startswith("tokenizer.")}
        digest = hashlib.sha256(json.dumps([VERSION, own], default=list).encode()).hexdigest()[:16]
        target = cache_folder() / f"tokenizer-{digest}"
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                written = Path(scratch, "tokenizer")
                written.mkdir()
                (written / "tokenizer_config.json").write_text(json.dumps(self._config()))
                self._tokenizer().save(str(written / "tokenizer.json"), pretty=False)
                with contextlib.suppress(OSError):  # Another process was first.
                    written.rename(target)
        return target

    def _named(self, role: str) -> int | None:
        default = -1 if self.splitting else SENTENCEPIECE_IDS.get(role, -1)
        number = self.keys.integer(f"{role}_token_id", default, least=-1, most=1 << 32)
        return number if number in range(len(self.tokens)) else None  # Converters write -1 for none, even unsigned.

    def _config(self) -> dict[str, Any]:
        named = {name: self._named(role) for role, name in NAMED_TOKENS.items()}
        config: dict[str, Any] = {name: self.tokens[number] for name, number in named.items() if number is not None}
        adds_start = self.keys.flag("add_bos_token", self.splitting.adds_start if self.splitting else True)
        config["add_bos_token"] = adds_start and "bos_token" in config
        templates = {
            key.removeprefix("tokenizer.chat_template")[1:] or "default": self.metadata.text(key)
            for key in self.metadata.values
            if key == "tokenizer.chat_template" or key.startswith("tokenizer.chat_template.")
        }
        if templates:
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        return config

    def _tokenizer(self) -> Tokenizer:
        try:
            tokenizer = self._byte_level(self.splitting) if self.splitting else self._sentencepiece()
            is_special = {self.tokens[number]: self.kinds[number] != USER_DEFINED for number in self.added}
            tokenizer.add_tokens([AddedToken(text, special=is_special[text], normalized=False) for text in is_special])
        except StartupError:
            raise
        except Exception as error:  # tokenizers raises plain Exception.
            raise StartupError(f"The tokenizer of {self.keys.file} is not valid: {shown(str(error))}.") from error
        return tokenizer

    def _ids(self) -> dict[str, int]:
        """Without the padding that converters add for the embedding's spare rows."""
        count = len(self.tokens)
        while count and self.kinds[count - 1] == UNUSED:
            count -= 1
        return {token: number for number, token in enumerate(self.tokens[:count])}

    def _byte_level(self, splitting: Splitting) -> Tokenizer:
        if splitting.by_rank:
            merges = self._merges_by(list(range(len(self.tokens))))
        else:
            merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in self.keys.texts("merges"))]
        ids = self._ids()
        for left, right in merges:
            if not (left in ids and right in ids and left + right in ids):
                raise StartupError(f"{self.keys.file} merges {shown(left)} and {shown(right)} without such tokens.")
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
        if self.keys.flag("normalizer.nfc", splitting.composes):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        merges = self._merges_by([-score for score in self.keys.numbers("scores", len(self.tokens), 0)])
        number = self._named("unknown")
        unknown = None if number is None else self.tokens[number]
        tokenizer = Tokenizer(models.BPE(self._ids(), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        default = "always" if self.keys.flag("add_space_prefix", True) else "never"
        prefix = self.keys.text("metaspace.prepend_scheme", default)
        if prefix == "always":  # Metaspace would add none to a text that begins with a space.
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=prefix, split=False)
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps if prefix == "never" else [*steps, decoders.Strip(" ", left=1)])
        return tokenizer

    def _merges_by(self, ranks: list[float]) -> list[tuple[str, str]]:
        """Every way to make each token of two others, for a tokenizer that ranks tokens and not pairs."""
        normal = {
            token: rank for token, rank, kind in zip(self.tokens, ranks, self.kinds, strict=True) if kind == NORMAL
        }
        merges = [
            (token[:cut], token[cut:])
            for token in normal
            for cut in range(1, min(len(token), LONGEST_MERGED))
            if len(token) <= LONGEST_MERGED and token[:cut] in normal and token[cut:] in normal
        ]
        # Of equal ranks, as runs of spaces have, the leftmost merge is due. Its left part has grown the longest.
        return sorted(merges, key=lambda pair: (normal[pair[0] + pair[1]], -len(pair[0])))


def splitting_of(keys: Metadata) -> Splitting | None:
    """None stands for SentencePiece."""
    model = keys.text("model")
    if model == "llama":
        return None
    if model != "gpt2":
        raise keys.invalid("model", "gpt2 or llama, because no other tokenizer is supported")
    name = keys.text("pre", "") or "default"
    if name not in SPLITTINGS:
        raise keys.invalid("pre", f"one of the supported kinds: {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]


def sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    """Under the names of generation_config.json. Rounding undoes the file's float32."""
    keys = metadata.under("general.sampling")
    found = {name: round(keys.number(key), 6) for key, name in SAMPLING.items() if key in keys}
    return found | ({"top_k": keys.integer("top_k", least=-1)} if "top_k" in keys else {})
