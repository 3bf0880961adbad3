"""Detectors for what goes wrong in a long run: divergence, stragglers, hangs, and requests to stop."""
