"""The endpoint on Ray Serve, and the oracle that calls one."""
