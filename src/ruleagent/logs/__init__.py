"""What the cells of a log mean: column roles, types, pairs and splits."""
