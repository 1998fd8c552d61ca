"""Compressed rows and index choices that layers share, as in DeepSeek V4.1."""
