"""Multi-head latent attention, as in DeepSeek V2 and V3."""
