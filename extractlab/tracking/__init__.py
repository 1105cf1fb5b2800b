"""MLflow: one parent run per command, one child per trial."""
