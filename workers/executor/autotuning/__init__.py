"""Choosing among fast paths at the start, by trying them."""
