"""Settling which commit of a hub model is served, before any rank or ingress looks for itself."""

import huggingface_hub
from pydantic import SecretStr

from latentserve.cluster.settings import Settings
from latentserve.workers.inspection import hub_commit


def pinned(settings: Settings) -> Settings:
    """Pins a hub model's commit and token, so that other machines and later rebuilds load the same files."""
    if commit := hub_commit(settings.options):
        token = settings.hf_token or ((own := huggingface_hub.get_token()) and SecretStr(own))
        return settings.model_copy(update={"revision": commit, "hf_token": token})
    return settings
