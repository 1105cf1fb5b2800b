"""The ADS-C paper's tables and figures, which the scripts beside this folder draw from MLflow."""
