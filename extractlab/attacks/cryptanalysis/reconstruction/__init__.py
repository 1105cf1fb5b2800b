"""Making a whole copy from the recovered layers, and checking it against the victim."""
