"""The defended endpoint: its HTTP routes, API keys and budgets, and its deployment on Ray Serve."""
