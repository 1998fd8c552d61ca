"""The residual stream, with a norm before each block."""
