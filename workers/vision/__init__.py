"""Turns images into rows for the decoder, with transformers' image processors, towers and projectors."""
