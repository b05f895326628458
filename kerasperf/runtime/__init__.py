"""Cores, threads, allocator, devices and precision policy. Imports without TensorFlow."""
