"""The back ends that run on a CPU."""
