"""How often the host calls on a GPU in a step, and waits for it. It needs none."""

import shapes
from step_costs import launches_of_a_layer, step_costs


def of_a_step() -> dict[str, float]:
    """One of 8 ranks of R1. It has fewer experts, which changes no count of a step with prefill."""
    costs = step_costs(shapes.V3 | shapes.FP8 | {"n_routed_experts": 16})
    return {f"{step}: {name}": count for step, cost in costs.items() for name, count in cost._asdict().items()}


def of_an_moe_layer() -> dict[str, float]:
    """What a decode graph holds for one layer of R1, with our own kernels. The target is 18 at most."""
    counts = launches_of_a_layer(shapes.V3 | shapes.FP8 | {"first_k_dense_replace": 0}, (1, 16, 128, 256))
    return {f"batch {batch}{', FP8 activations' * fp8}: launches": count for (batch, fp8), count in counts.items()}
