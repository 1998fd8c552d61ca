"""Sparse attention with scalable softmax (SSMax), as in Mistral Large 4."""
