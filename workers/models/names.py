"""The other names that a family's tensors go by. Publishers, transformers and llama.cpp each have their own."""

import re


class Rename:
    """Replace a pattern in stored names. With several replacements, the tensor's rows divide equally among them."""

    def __init__(self, pattern: str, *replacements: str) -> None:
        self.pattern = re.compile(pattern)
        self.replacements = replacements


Renames = tuple[Rename, ...]

# transformers keeps KDA's decay in a module of its own, and joins the three convolutions.
KDA_NAMES = (
    Rename(r"\.forget_gate\.", "."),
    Rename(r"\.conv1d\.", ".q_conv1d.", ".k_conv1d.", ".v_conv1d."),
)
# transformers keeps each hyper-connection in a module of its own.
HYPER_NAMES = (Rename(r"\.(attn|ffn)_hc\.", r".hc_\1_"),)
# Moonshot's hybrids and DeepSeek V4 name their experts as Mixtral does.
MIXTRAL_NAMES = (
    Rename(r"\.block_sparse_moe\.", ".mlp."),
    Rename(r"\.w1\.", ".gate_proj."),
    Rename(r"\.w2\.", ".down_proj."),
    Rename(r"\.w3\.", ".up_proj."),
)


def declared_names(stored: str, renames: Renames) -> list[str]:
    """Return the name that the layers declare for a stored tensor, or one name for each of its parts."""
    names = [stored]
    for rename in renames:
        if rename.pattern.search(names[0]):
            names = [rename.pattern.sub(replacement, name) for name in names for replacement in rename.replacements]
    return names
