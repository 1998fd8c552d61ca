"""The tuned CPU kernels: C with vector extensions, compiled on the machine that runs it."""
