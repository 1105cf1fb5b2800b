"""The networks that extractlab builds: by name, from the keys of a state dict, or at random."""
