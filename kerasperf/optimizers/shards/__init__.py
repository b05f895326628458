"""Divides an optimizer's state among the workers, each of which then updates its part."""
