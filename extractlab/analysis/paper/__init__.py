"""The tables and figures of the ADS-C paper (arXiv 2607.15467), from the results of distillation sweeps."""
