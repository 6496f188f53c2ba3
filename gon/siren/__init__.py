"""The sinusoidal network, its derivatives, and its fast paths."""
