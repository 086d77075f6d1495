"""From pictures to results: the model, references, groups and streams."""
