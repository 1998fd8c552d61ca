"""DeepSeek V4's attention: a sliding window with sinks, and compressed rows for all that lies before it."""
