"""What a model needs of each rank, and how to split it. None of this needs weights or torch."""
