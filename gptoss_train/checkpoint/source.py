"""Opening weights, wherever they come from."""
