"""The run folder: its files, the state that its checkpoints store, saving, resuming, and its copy in a remote store."""
