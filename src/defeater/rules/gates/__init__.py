"""The five gates of a chord study: `evidence` says what they read, and `judge` returns the verdict."""
