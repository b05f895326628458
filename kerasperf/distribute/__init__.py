"""Engines, the launcher, the gradient exchange and sharding."""
