"""Hyper-connections whose weights for reading lag one block, as in DeepSeek V4.1."""
