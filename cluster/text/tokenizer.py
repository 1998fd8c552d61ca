"""A checkpoint's tokenizer and chat template."""

import json
from pathlib import Path
from typing import Any

from latentserve.workers.messages import StartupError


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # Not AutoTokenizer: DeepSeek's config names a Llama class, which would rebuild it and lose its spaces.
        from transformers import PreTrainedTokenizerFast

        if not (folder / "tokenizer.json").exists():
            raise StartupError(f"{folder} has no tokenizer.json.")
        try:
            self.wrapped = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # tokenizers raises plain Exception.
            raise StartupError(f"The tokenizer in {folder} cannot be read: {' '.join(str(error).split())}") from error
        self.backend = self.wrapped.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        config = folder / "tokenizer_config.json"
        self.adds_start = config.exists() and bool(json.loads(config.read_bytes()).get("add_bos_token"))

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """With `add_special`, a model that wants a start token gets one, whether or not the text has its own."""
        # Only the batch call lets other threads run meanwhile.
        tokens: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids
        start = self.wrapped.bos_token_id
        if not add_special or start is None:
            return tokens
        if tokens[:2] == [start, start]:
            return tokens[1:]
        return [start, *tokens] if self.adds_start and tokens[:1] != [start] else tokens

    def decode(self, tokens: list[int], skip_special: bool = True) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=skip_special))

    def render(self, messages: list[dict[str, Any]]) -> str:
        return str(self.wrapped.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
