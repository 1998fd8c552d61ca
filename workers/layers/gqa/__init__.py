"""Grouped-query attention, as in Llama."""
