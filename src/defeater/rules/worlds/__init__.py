"""Planted worlds: data whose truth is known, judged by the very rules that judge real studies."""
