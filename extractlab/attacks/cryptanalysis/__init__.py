"""Label-only extraction of ReLU networks. docs/extraction.md explains the stages."""
