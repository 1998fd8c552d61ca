"""Models with sparse attention that were converted as `deepseek2`, which drops their indexer."""

import re
from pathlib import PurePath

from latentserve.workers.models.gguf.metadata import Metadata
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.features import SPARSE
from latentserve.workers.protocol.startup import StartupError

TOP_K_KEY = "deepseek2.attention.indexer.top_k"
PUBLISHED_TOP_K = 2048
SPARSE_MODEL = re.compile(r"(deepseek[-_. ]*v?3[-_. ]?2|glm[-_ ]?5)(?![0-9b])", re.IGNORECASE)
NAMES = ("name", "basename", "version", "finetune", "base_model.0.name", "base_model.0.repo_url", "source.url")
V32_TOKEN = "\uff5cDSML\uff5c"  # No DeepSeek with dense attention has it.
GLM_5_SHAPE = (78, 256)  # Layers and experts.


def refuse_lost_indexer(metadata: Metadata, model: ModelSpec, max_context: int | None) -> None:
    """Refuse a context past the lost indexer's top-k. Up to there every token is chosen, so dense is exact."""
    is_sparse = any(SPARSE in mixer.features for mixer in model.mixers)
    if is_sparse or metadata.text("general.architecture") != "deepseek2":
        return
    top_k = metadata.integer(TOP_K_KEY, PUBLISHED_TOP_K if was_sparse(metadata, model) else 0, least=0)
    if top_k and model.context_under(max_context) > top_k:
        raise StartupError(
            f"{metadata.file} is a model with sparse attention, such as DeepSeek V3.2, that was converted without its "
            f"indexer, so its answers change past {top_k:,} tokens. Use a deepseek32 or glm-dsa file, or add "
            f"--max-context {top_k}, or accept dense attention with --override-kv {TOP_K_KEY}=int:0."
        )


def was_sparse(metadata: Metadata, model: ModelSpec) -> bool:
    general = metadata.under("general")
    names = " ".join([*(general.text(key, "") for key in NAMES), PurePath(metadata.file).name])
    is_named_so = SPARSE_MODEL.search(names) is not None and "distill" not in names.lower()
    has_token = V32_TOKEN in metadata.texts("tokenizer.ggml.tokens", [])
    return is_named_so or has_token or (len(model.layers), model.experts) == GLM_5_SHAPE
