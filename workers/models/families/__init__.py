"""A file for each family. Each defines `FAMILY`, and `registry.py` finds them all."""
