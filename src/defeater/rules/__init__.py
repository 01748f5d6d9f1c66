"""Statistics and criteria: arrays in, findings out. Nothing here sees a model, a file or a clock."""
