"""Kimi Delta Attention, which keeps a matrix for each head in place of a row for each token."""
