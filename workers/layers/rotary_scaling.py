"""The frequencies of a rotary embedding, under each way of stretching it over a longer context."""

import math
from typing import Any

import torch
from torch import Tensor


def scaled_waves(parameters: dict[str, Any], width: int) -> tuple[Tensor, float]:
    """Return the frequencies [width / 2] in float32, and the amplitude."""
    periods = parameters["rope_theta"] ** (torch.arange(0, width, 2) / width)  # In tokens for each radian.
    match parameters["rope_type"]:
        case "default" | "dynamic":  # Dynamic scaling begins where the context ends.
            return 1 / periods, 1.0
        case "none":
            return torch.zeros_like(periods), 1.0
        case "linear":
            return 1 / periods / parameters["factor"], 1.0
        case "llama3":
            return llama3(parameters, 1 / periods), 1.0
        case "yarn":
            return yarn(parameters, periods), stated_amplitude(parameters, yarn_amplitude(parameters))
        case "longrope":
            factors = torch.tensor(parameters["short_factor"], dtype=torch.float32)
            return 1 / (factors * periods), stated_amplitude(parameters, longrope_amplitude(parameters))
    raise ValueError(parameters["rope_type"])


def llama3(parameters: dict[str, Any], frequencies: Tensor) -> Tensor:
    """Slow the waves that make few turns in the original context, keep those that make many, and blend between."""
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = parameters["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return (1 - kept) * frequencies / parameters["factor"] + kept * frequencies


def yarn(parameters: dict[str, Any], periods: Tensor) -> Tensor:
    """As `llama3`, but the blend is linear in the wave's index."""
    pairs = len(periods)

    def index_of(turns: float) -> float:
        period = parameters["original_max_position_embeddings"] / (turns * 2 * math.pi)
        return pairs * math.log(period) / math.log(parameters["rope_theta"])

    first, last = index_of(parameters.get("beta_fast") or 32), index_of(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    return 1 / (stretch(parameters) * periods) * (1 - kept) + 1 / periods * kept


def yarn_amplitude(parameters: dict[str, Any]) -> float:
    growth = math.log(max(1, stretch(parameters)))
    rotary, whole = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return (1 + 0.1 * rotary * growth) / (1 + 0.1 * whole * growth) if rotary and whole else 1 + 0.1 * growth


def longrope_amplitude(parameters: dict[str, Any]) -> float:
    growth = math.log(max(1, stretch(parameters)))
    return math.sqrt(1 + growth / math.log(parameters["original_max_position_embeddings"]))


def stated_amplitude(parameters: dict[str, Any], otherwise: float) -> float:
    stated = parameters.get("attention_factor")
    return otherwise if stated is None else stated


def stretch(parameters: dict[str, Any]) -> float:
    if (factor := parameters.get("factor")) is None:
        factor = parameters["max_position_embeddings"] / parameters["original_max_position_embeddings"]
    return factor
