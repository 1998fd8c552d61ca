"""The tokens that llama.cpp knows by name, since generation_config.json does not reach a GGUF file."""

BAR = "\uff5c"  # DeepSeek's special tokens use these two characters in place of bars and spaces.
SPACE = "\u2581"
ENDS = {
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>", "<|endoftext|>",
    "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>",
    "<|tool_response>", "</s>", "<eos>", "<EOT>", "_<EOT>", f"{SPACE}<EOT>", "[EOT]", "[EOS]", "[e~[",
    f"<{BAR}end{SPACE}of{SPACE}sentence{BAR}>",
}  # fmt: skip
# Beside either pair, "<|end|>" ends only a part of the reply.
CHANNEL_ENDS = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})
# The markers of fill-in-the-middle prompts, for a file that does not declare them.
BY_ROLE = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", f"<{BAR}fim{SPACE}begin{BAR}>", "<PRE>",
                f"{SPACE}<PRE>", "<|code_prefix|>", "<|prefix|>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", f"<{BAR}fim{SPACE}hole{BAR}>", "<SUF>",
                f"{SPACE}<SUF>", "<|code_suffix|>", "<|suffix|>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", f"<{BAR}fim{SPACE}end{BAR}>", "<MID>",
                f"{SPACE}<MID>", "<|code_middle|>", "<|middle|>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip
ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
KNOWN = ENDS.union(*BY_ROLE.values())
