"""The guard: it meters the answers near the decision boundary, and changes none. See docs/guard.md."""
