"""FlashInfer's kernels, on offer as fast paths. Each module here offers some to `backend.py`."""
