"""Scores masks against a labelled dataset."""
