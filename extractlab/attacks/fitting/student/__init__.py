"""The network that is fitted, and the steps that change it. Nothing here sends a query."""
