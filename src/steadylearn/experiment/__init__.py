"""Experiments: a configuration, the run that it describes, and the run's output directory."""
