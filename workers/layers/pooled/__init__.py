"""Sparse attention whose indexer scores pools of tokens, and the gated pooler that makes their keys."""
