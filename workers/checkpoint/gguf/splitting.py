"""How each byte-level tokenizer cuts text into words. A file gives only a name, in `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each pattern splits the pieces that the previous one left.
    whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges say.
    adds_start: bool = False  # Whether a BOS token is added, unless the file says otherwise.
    composes: bool = False  # Text is first put in Unicode's form NFC.
    by_rank: bool = False  # As in tiktoken, any two tokens merge if that makes a third.


CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
DIGIT = r"\p{N}"
DIGITS = r"\p{N}{1,3}"
GPT2 = rf"{CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{SYMBOLS}|\s+(?!\S)|\s+"
DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
# The letters that have a case, as DeepSeek's first tokenizer lists them. Unicode has more.
CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def any_case_words(digits: str) -> str:
    return rf"(?i:{CONTRACTION})|{LEAD}\p{{L}}+|{digits}|{SYMBOLS}[\r\n]*|{SPACES}"


def cased_words(only: str = "", ending: str = "") -> str:
    """Build a pattern in which a capital after a small letter begins a new word."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"


AFTER_CASED_WORDS = rf"{DIGIT}|{SYMBOLS}[\r\n/]*|{SPACES}"
KIMI_WORDS = cased_words(only=r"&&[^\p{Han}]", ending=f"(?i:{CONTRACTION})?")
DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
DEEPSEEK_V3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
    f"|[\u3105-\u312f]+|{HAN_AND_KANA}"
)
LLAMA3 = Splitting((any_case_words(DIGITS),), whole_words=True, adds_start=True)
QWEN2 = Splitting((any_case_words(DIGIT),), composes=True)
DEEPSEEK_V3 = Splitting((DIGITS, HAN_AND_KANA, DEEPSEEK_V3_WORDS))
GLM4 = Splitting(LLAMA3.patterns, whole_words=True)
KIMI_PATTERN = rf"\p{{Han}}+|{KIMI_WORDS}|{DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}"
TEKKEN = Splitting((f"{cased_words()}|{AFTER_CASED_WORDS}",), whole_words=True, adds_start=True)

SPLITTINGS = {
    "bailingmoe2": Splitting(QWEN2.patterns),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT)),
    "deepseek-llm": Splitting((r"[\r\n]", rf"\s?[{CASED}]+", DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, DIGIT)),
    "deepseek-r1-qwen": QWEN2,
    "deepseek-v3": DEEPSEEK_V3,
    "glm4": GLM4,
    "glm5": GLM4,
    "gpt-2": Splitting((GPT2,)),
    "joyai-llm": DEEPSEEK_V3,
    "kimi-k2": Splitting((KIMI_PATTERN,), whole_words=True, by_rank=True),
    "llama-bpe": LLAMA3,
    "llama-v3": LLAMA3,
    "llama3": LLAMA3,
    "pixtral": TEKKEN,
    "qwen2": QWEN2,
    "smollm": Splitting((DIGIT, GPT2)),
    "tekken": TEKKEN,
    "youtu": Splitting(
        (YOUTU_SCRIPTS, f"{cased_words(ending=f'(?i:{CONTRACTION})?')}|{AFTER_CASED_WORDS}"), whole_words=True
    ),
}

# Files that lack `tokenizer.ggml.pre` are recognized by the start of the SHA-256 of their merges, one to a line.
BY_MERGES = {
    "3c86e94c54c92cfe": "deepseek-coder",
    "cb5bed793622288a": "deepseek-llm",
    "04e3597d7996f292": "gpt-2",
    "0cd100e0ab7dbd83": "llama-bpe",
    "bbeef245f0b03a96": "qwen2",
    "aea6ed50becdb3be": "smollm",
}
