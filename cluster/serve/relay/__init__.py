"""Requests and responses travel between Serve's proxy and each ingress over one connection of their own.

Serve would make several actor calls for each request and a Ray object of each chunk. That costs milliseconds, forms a
queue that knows nothing of keys, and sets no bound on what a slow client leaves unread.
"""
