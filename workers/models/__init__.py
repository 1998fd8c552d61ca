"""The decoder, and the families: from a config to a `ModelSpec`."""
