"""`extractlab check`: how a model and its data were read, and what looks wrong."""
