"""Engram: rows that hashes of the latest tokens pick from huge tables on the host, as in DeepSeek V4.1."""
