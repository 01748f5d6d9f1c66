"""Models behind one interface: items and arms in, arrays out."""
