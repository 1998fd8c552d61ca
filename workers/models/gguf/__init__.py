"""Rebuilds, from a GGUF file's metadata, the config.json that the model was converted from."""
