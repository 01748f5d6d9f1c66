"""The report: a module a kind gathers what its record shows, and a template of the same name sets it."""
