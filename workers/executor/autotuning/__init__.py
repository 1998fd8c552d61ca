"""Autotuning: choosing among fast paths at the start, by checking and timing them."""
