"""Plans a training step so that it fits into memory."""
