"""The dense gated MLP."""
