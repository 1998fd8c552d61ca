"""Copies, on the device, of the experts that are in host memory."""
