"""The cache's pages: their memory, sharing, sharding, spill and edits."""
