"""The stages that query the decision boundary: the survey, the subspace, and walks to dual points."""
