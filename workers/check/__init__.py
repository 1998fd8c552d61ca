"""`latentserve check`: kernels and small models against their references. The tests run the same checks."""
