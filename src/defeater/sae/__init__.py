"""Sparse dictionaries: their file formats, their training and their comparison."""
