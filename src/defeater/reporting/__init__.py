"""Verdicts and records, shown in the terminal and as HTML."""
