"""The classes of tokens that Engram hashes alike, such as " The", "the" and "THE"."""

import functools
from pathlib import Path

import numpy as np

from latentserve.workers.layers.engram.spec import TokenClasses
from latentserve.workers.protocol.startup import StartupError

KEPT_SPACE = "\ue000"  # A token that is only white space has this form while the others are stripped.


def classes_by_token(spec: TokenClasses, tokenizer: Path) -> np.ndarray:
    """Return each token's class. An ID that the tokenizer lacks has the padding's."""
    found = spec.stated or number_classes(tokenizer, tokenizer.stat().st_mtime_ns if tokenizer.exists() else 0)
    if max(found) + 1 != spec.count or spec.padding >= len(found):
        raise StartupError(
            f"The tokens of {tokenizer} fall into {max(found) + 1:,} classes, but Engram's tables were made for "
            f"{spec.count:,} (engram_compressed_vocab_size); use the model's own tokenizer."
        )
    return np.array([*found, *[found[spec.padding]] * (spec.vocabulary - len(found))], np.int64)


@functools.lru_cache(1)
def number_classes(path: Path, _version: int) -> tuple[int, ...]:
    """Number the classes in the order of their first tokens."""
    from tokenizers import Regex, Tokenizer, normalizers

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower type.
        raise StartupError(f"Engram's hashes need {path}, which cannot be read ({error}).") from error
    folding = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    spacing = [normalizers.Replace(Regex(r"[ \t\r\n]+"), " "), normalizers.Replace(Regex("^ $"), KEPT_SPACE)]
    normalizer = normalizers.Sequence([*folding, *spacing, normalizers.Strip(), normalizers.Replace(KEPT_SPACE, " ")])

    def name_of_class(token: int) -> str:
        text = tokenizer.decode([token], skip_special_tokens=False)
        is_part_of_character = "\ufffd" in text
        return str(tokenizer.id_to_token(token) if is_part_of_character else normalizer.normalize_str(text) or text)

    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(name_of_class(token), len(numbers)) for token in range(tokenizer.get_vocab_size()))
