"""The embedding and the output head, which the ranks divide by token."""
