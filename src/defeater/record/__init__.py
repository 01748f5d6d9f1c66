"""What is frozen and what is recorded, and the hashes that tie the two together."""
