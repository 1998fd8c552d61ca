"""One decoder for every family, split over the ranks."""
