"""`train --track`: logs a run to MLflow or to Weights & Biases."""
