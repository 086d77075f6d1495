"""A job takes a source through a Predictor into an output folder. It logs, and never prints."""
