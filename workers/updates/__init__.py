"""New weights for a running group, and sleep, for trainers."""
