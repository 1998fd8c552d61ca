"""The ways in which safetensors checkpoints are quantised. Only `readers` and `packing` need torch."""
