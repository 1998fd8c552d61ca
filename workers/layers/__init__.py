"""The kinds of layer. Each folder has a spec, which needs no torch, and the module that computes it."""
