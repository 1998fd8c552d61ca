"""The tuned CPU kernels: C with vector extensions, compiled on the machine that runs it."""

# These decode batch sizes get a tape. Padding is not free on a CPU, and larger steps hide Python's overhead.
TAPED_BATCHES = (1, 2, 3, 4, 5, 6)
