"""Ray Tune: runs trials in parallel."""
