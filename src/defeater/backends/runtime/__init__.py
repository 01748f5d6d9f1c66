"""What both back ends need of torch: devices, batches, hooks, edits and weights."""
