"""Serve shows an application's `args` and `runtime_env` in its dashboard and logs, so they must hold no secret."""

import re
from collections.abc import Mapping
from typing import Any

from latentserve.cluster.settings.yaml_file import field_name
from latentserve.workers.protocol.startup import StartupError

KEYS = re.compile(r"(latentserve_|vllm_)?((admin_)?api_key|hf_token)")
URLS = re.compile(r"(latentserve_)?(database_url|otlp_(traces_)?endpoint)")
CREDENTIALS = re.compile(r"://[^/@]*:[^/]*@|[?&][\w-]*(password|token|key|secret)=", re.IGNORECASE)


def refuse_secrets(section: str, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        name = field_name(key).lower()
        if value and (KEYS.fullmatch(name) or (URLS.fullmatch(name) and CREDENTIALS.search(str(value)))):
            raise StartupError(
                f"Serve shows an application's {section} in Ray's dashboard and logs, so {key} cannot be given there. "
                "Set it as a variable where `ray start` runs, such as LATENTSERVE_API_KEY or HF_TOKEN, and replace "
                "the secret that has been shown."
            )
        for entry in value if name == "models" and isinstance(value, list) else []:
            refuse_secrets(section, entry if isinstance(entry, dict) else {})
