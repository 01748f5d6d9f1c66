"""What the user writes: the study file, its items and the templates."""
