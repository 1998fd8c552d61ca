"""Chat templates, tokenization, constrained decoding, and the parsers for reasoning and tool calls."""
