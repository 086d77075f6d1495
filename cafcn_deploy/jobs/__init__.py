"""Whole runs: a source, a Predictor and sinks. Nothing here prints."""
