"""Errors, usage and finish reasons in the shapes of each protocol."""
