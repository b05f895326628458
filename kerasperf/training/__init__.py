"""Joins the runtime, optimizer, engine and callbacks to the `fit` of a Keras model."""
