"""Ranks the settings of a distillation sweep, for its report and for the scripts in analysis/."""
