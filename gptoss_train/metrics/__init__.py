"""Where a run's metrics go: a list of `MetricLogger`s for the console, JSON Lines files and W&B."""
