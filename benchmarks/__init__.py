"""Timings, each beside the fastest other way of doing the same job."""
