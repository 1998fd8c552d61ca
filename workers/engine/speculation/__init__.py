"""Speculative decoding: drafting the next tokens, so that one step can verify several."""
