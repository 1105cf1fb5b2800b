"""Targets: what an attack is run against, either a local model behind a defense or an endpoint."""
