"""One model behind the server's own API, with no Ray and no router. The SDK's `LLM` runs this as a child process."""
