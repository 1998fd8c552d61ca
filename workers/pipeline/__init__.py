"""Pipeline stages: runs of layers, through which several steps pass at once."""
