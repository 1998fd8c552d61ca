"""Builds prompts: the renderers, what each template supports, and histories and tools adapted to it."""
