"""The OpenAI-compatible routes: thin translations onto one generation path."""
