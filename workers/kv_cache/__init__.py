"""The cache of keys and values: what it holds, its pages, who holds them, and where else they are kept."""
