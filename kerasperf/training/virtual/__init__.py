"""Trains as a number of workers that is set apart from the number of processes."""
