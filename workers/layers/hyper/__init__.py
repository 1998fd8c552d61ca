"""Several residual streams, joined by hyper-connections."""
