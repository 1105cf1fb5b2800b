"""What an attack is run against: a local model behind a defense, or an endpoint."""
