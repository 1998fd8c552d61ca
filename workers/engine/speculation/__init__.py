"""Guessing the next tokens, so that one step can confirm several."""
