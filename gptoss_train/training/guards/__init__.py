"""What watches a run's steps for faults that raise no exception."""
