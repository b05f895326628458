"""Trains 16-bit weights through float32 copies, which stand in for them in an update."""
