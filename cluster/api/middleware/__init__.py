"""Middleware that normalizes clients' HTTP into the one form that the routes expect."""
