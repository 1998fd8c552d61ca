"""OpenAI's Batch API, and the files that it reads and writes."""
