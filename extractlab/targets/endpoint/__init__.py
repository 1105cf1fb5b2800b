"""An endpoint as a target: the HTTP client, its budget, and the answers that it has paid for."""
