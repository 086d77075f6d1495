"""From labelled folders to training batches."""
