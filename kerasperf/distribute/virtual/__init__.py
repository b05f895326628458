"""Collectives among virtual workers, whose bits do not depend on the number of processes."""
