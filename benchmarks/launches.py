"""How often the host calls on a GPU in a step, and waits for it. It needs none."""

import shapes
from step_costs import launches_of_a_layer, step_costs


def of_a_step() -> dict[str, float]:
    """One of 8 ranks of R1. It has fewer experts, which changes no count."""
    costs = step_costs(shapes.V3 | shapes.FP8 | {"n_routed_experts": 16})
    return {f"{step}: {name}": count for step, cost in costs.items() for name, count in cost._asdict().items()}
