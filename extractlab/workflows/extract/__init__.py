"""`extractlab extract`, and the Python function of that name."""
