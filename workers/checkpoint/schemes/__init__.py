"""The ways in which safetensors checkpoints are quantized. Only `readers` and `packing` need torch."""
