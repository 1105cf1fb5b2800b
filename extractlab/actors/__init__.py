"""Ray actors for the label-only attack. They schedule `cryptanalysis`, and compute nothing themselves."""
