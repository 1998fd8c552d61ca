"""Latent attention over the rows that an indexer chooses, as in DeepSeek V3.2."""
