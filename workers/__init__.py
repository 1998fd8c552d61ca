"""One rank of a group: its step loop, scheduler, cache and share of the model."""
