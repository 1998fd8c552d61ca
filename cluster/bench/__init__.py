"""Load for any OpenAI-compatible server."""
