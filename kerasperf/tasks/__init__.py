"""A task is a model, its data, loss, metrics and presets."""
