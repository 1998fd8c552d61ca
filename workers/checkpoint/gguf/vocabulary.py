"""A GGUF file's tokenizer, chat templates, end tokens and sampling defaults, as the ingress takes them."""

import array
import hashlib
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from latentserve.kernels.folders import cache_folder, creating_folder
from latentserve.workers.checkpoint.gguf import markers
from latentserve.workers.checkpoint.gguf.splitting import BY_MERGES, SPLITTINGS, Splitting
from latentserve.workers.models.gguf.metadata import Metadata, shown
from latentserve.workers.protocol.startup import StartupError

VERSION = 2  # Raise this whenever the written files change.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
SPACE = "\u2581"  # This is how SentencePiece writes a space.
LONGEST_MERGED = 1024  # Characters. Finding a token's merges takes a time that grows with the square of this.
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


class Vocabulary:
    def __init__(self, metadata: Metadata, rows: int) -> None:
        """`rows` is the count of the embedding's rows."""
        self.metadata = metadata
        self.keys = keys = metadata.under("tokenizer.ggml")
        self.splitting = splitting_of(keys)
        self.tokens = keys.texts("tokens")
        if not 0 < len(self.tokens) <= rows:
            raise StartupError(f"{keys.file} has {len(self.tokens):,} tokens for an embedding of {rows:,} rows.")
        self.kinds = keys.numbers("token_type", len(self.tokens), NORMAL)
        self.ends = self._settle_markers()
        self.added = [number for number, kind in enumerate(self.kinds) if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
        self.config = self._config()
        self.adds_end = keys.flag("add_eos_token") and "eos_token" in self.config
        if self.splitting:
            self.composes = keys.flag("normalizer.nfc", self.splitting.composes)
        else:
            default = "always" if keys.flag("add_space_prefix", True) else "never"
            self.prepend_scheme = keys.text("metaspace.prepend_scheme", default)
        if metadata.values.get("tokenizer.ggml.suppress_tokens") != array.array("i"):
            keys.refuse_unless("suppress_tokens", 0)
        metadata.under("tokenizer").refuse_unread_overrides()

    def end_tokens(self) -> set[int]:
        return self.ends

    def folder(self) -> Path:
        """Return the cached folder with the tokenizer.json and its config, and write it on first use."""
        own = {key: value for key, value in self.metadata.values.items() if key.startswith("tokenizer.")}
        digest = hashlib.sha256(json.dumps([VERSION, own], default=list).encode()).hexdigest()[:16]
        target = cache_folder() / f"tokenizer-{digest}"
        if not target.exists():
            with creating_folder(target) as written:
                (written / "tokenizer_config.json").write_text(json.dumps(self.config))
                self._tokenizer().save(str(written / "tokenizer.json"), pretty=False)
        return target

    def _settle_markers(self) -> set[int]:
        """Make control tokens of those that llama.cpp knows by name, whatever their type. Returns the end tokens."""
        ids = {token: number for number, token in enumerate(self.tokens) if token in markers.KNOWN}
        if self.splitting and "</s>" in ids and self.kinds[ids["</s>"]] == NORMAL:
            del ids["</s>"]  # In Qwen's vocabulary it is an HTML tag.
        if "<|end|>" in ids and any(names <= ids.keys() for names in markers.CHANNEL_ENDS):
            self.kinds[ids.pop("<|end|>")] = USER_DEFINED
        ends = {ids[name] for name in ids.keys() & markers.ENDS}
        for number in ends:
            self.kinds[number] = CONTROL
        by_role = {role: self._named(role) for role in (*markers.ENDING_ROLES, *markers.BY_ROLE)}
        for role, names in markers.BY_ROLE.items():
            if by_role[role] is None and (found := [ids[name] for name in names if name in ids]):
                by_role[role] = found[0]
                self.kinds[found[0]] = CONTROL
        return ends | {named for role in markers.ENDING_ROLES if (named := by_role[role]) is not None}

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
            if self.adds_end:
                end = [("end", self._named("eos"))]
                tokenizer.post_processor = processors.TemplateProcessing(single="$A end", special_tokens=end)
        except StartupError:
            raise
        except Exception as error:  # tokenizers raises plain Exception.
            raise StartupError(f"The tokenizer of {self.keys.file} is not valid: {shown(str(error))}.") from error
        return tokenizer

    def _ids(self) -> dict[str, int]:
        """Return each token's ID, without the padding tokens that converters add for the embedding's spare rows."""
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
        if self.composes:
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
        prefix = self.prepend_scheme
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
        # Among equal ranks, as in runs of spaces, the leftmost merge goes first. It has the longest left part.
        return sorted(merges, key=lambda pair: (normal[pair[0] + pair[1]], -len(pair[0])))


def splitting_of(keys: Metadata) -> Splitting | None:
    """Return the pre-tokenizer of a byte-level vocabulary, or None for SentencePiece."""
    model = keys.text("model")
    name = keys.text("pre", "")
    if model == "llama":
        return None
    if model != "gpt2":
        raise keys.invalid("model", "gpt2 or llama, because no other tokenizer is supported")
    name = name or recognised_splitting(keys)
    if name not in SPLITTINGS:
        raise keys.invalid("pre", f"one of the supported kinds: {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]


def recognised_splitting(keys: Metadata) -> str:
    digest = hashlib.sha256("\n".join(keys.texts("merges")).encode()).hexdigest()[:16]
    if digest not in BY_MERGES:
        raise StartupError(
            f"{keys.file} does not say how its text is cut into words, and a wrong guess would change its tokens. "
            f"Add --override-kv tokenizer.ggml.pre=str:KIND, with one of {', '.join(SPLITTINGS)}."
        )
    return BY_MERGES[digest]


def sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    """Return the sampling defaults under generation_config.json's names. Rounding undoes the file's float32 error."""
    keys = metadata.under("general.sampling")
    found = {name: round(keys.number(key), 6) for key, name in SAMPLING.items() if key in keys}
    found |= {"top_k": keys.integer("top_k", least=-1)} if "top_k" in keys else {}
    for sampler in ("mirostat", "xtc_probability"):
        keys.refuse_unless(sampler, 0)
    keys.refuse_unread_overrides()
    return found
