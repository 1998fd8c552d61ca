"""JSON schemas as clients write them, rewritten to the keywords that llguidance enforces."""
