"""From a bundle to a checked, cached engine."""
