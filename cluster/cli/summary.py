"""What `latentserve serve` prints once it is serving."""

import os
from typing import Any

import ray

from latentserve.cluster.serve.embedded import usual_token_path
from latentserve.cluster.serve.ray_private import dashboard_url
from latentserve.cluster.settings import Settings


def summary(settings: Settings, cluster: dict[str, Any], quantizations: dict[str, str | None]) -> str:
    """Returns the startup summary. `quantizations` is keyed by model name."""
    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{settings.port}"
    key = "an API key" if settings.has_keys else "no key"
    lines = [
        f"Serving {model.name} at {url}/v1\n  {shape_of(model, cluster, quantizations[model.name])}"
        for model in settings.served
    ]
    lines += [
        f"  The API needs {key}" + (", as `Authorization: Bearer KEY`; /health needs none" * settings.has_keys),
        f"  Open {url} in a browser to chat and to watch the cluster",
        f"  Prometheus can scrape {url}/metrics (needs {key})",
    ]
    has_token = os.environ.get("RAY_AUTH_MODE", "").lower() != "disabled"
    token = "Ray's token" if has_token else "no token"
    lines += [
        f"  Ray dashboard: {dashboard_url()} (needs {token})",
        f"  Ray's metrics: http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics (needs {token})",
    ]
    return "\n".join([*lines, f"  Ray's token is {token_place()}"] if has_token else lines)


def token_place() -> str:
    if os.environ.get("RAY_AUTH_TOKEN"):
        return "the value of RAY_AUTH_TOKEN"
    path = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(usual_token_path())
    return f"in {path}" + ("; `ray get-auth-token` prints it" if path == str(usual_token_path()) else "")


def shape_of(model: Settings, cluster: dict[str, Any], quantization: str | None) -> str:
    groups = [group for group in cluster["groups"] if (group["model"], group["role"]) == (model.name, "decode")]
    scaling = " (from {} to {})".format(*model.group_range) if model.max_groups else ""
    shape = f"groups: {len(groups)}{scaling}, ranks: {ranks_of(model)}"
    if model.prefill_groups:
        shape += f", prefill groups: {model.prefill_groups}, ranks: {ranks_of(model.for_prefill)}"
    group = next((group for group in groups if group["state"] == "ready"), None)
    shape += f", kernels: {group['kernels']}, dtype: {group['dtype']}" if group else ""
    shape += f", quantization: {quantization or 'none'}"
    if group:
        shape += f", cache: {group['cache_tokens_total']:,} tokens" + " in fp8" * model.options.fp8_cache
        shape += f"\n  {group['advice']}" if group.get("advice") else ""
    return shape


def ranks_of(group: Settings) -> str:
    return str(group.options.ranks) + (f" in {group.pipeline_parallel} stages" if group.pipeline_parallel > 1 else "")
