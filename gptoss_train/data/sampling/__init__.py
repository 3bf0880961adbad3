"""Turns stored documents into training sequences: shuffling, packing and mixing, all addressable by index."""
