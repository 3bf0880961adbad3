"""Describe this package."""
