"""GGUF files, as llama.cpp writes them. Only the reader needs torch."""
