"""Conversations on disk: SQLite or PostgreSQL."""
