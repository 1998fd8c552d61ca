"""From a GGUF file's metadata to the config.json that the model was converted from."""
