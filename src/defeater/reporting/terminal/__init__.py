"""What each command prints. `verdict` draws the frame, and a module a kind the body."""
