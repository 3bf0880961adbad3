"""From a name or a config to a model: opening weights wherever they are, and resolving them into a `ModelSpec`."""
