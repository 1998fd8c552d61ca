"""Attention over depth: a residual stream whose blocks read a softmax mix of what earlier layers have written."""
