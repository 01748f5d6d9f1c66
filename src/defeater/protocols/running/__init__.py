"""What every run works with: the weights, the record, and the workers that measure."""
