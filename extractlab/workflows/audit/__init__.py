"""`extractlab audit`, of a local model or of an endpoint."""
