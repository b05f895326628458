"""Run records and speed statistics. Imports without TensorFlow."""
