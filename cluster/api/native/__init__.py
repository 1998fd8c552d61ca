"""The server's own routes, which belong to no other API: the cluster, the cache and the tokenizer."""
