"""Kernels for NVIDIA GPUs: our own in Triton, and FlashInfer's attention."""

import os

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns of a new default unless it is told.
