"""Paths for JAX on a GPU. They give the same values on a CPU, where they are tested."""
