"""The dense SwiGLU MLP."""
