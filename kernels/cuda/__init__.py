"""Kernels for NVIDIA GPUs: our own in Triton, and FlashInfer's attention."""
