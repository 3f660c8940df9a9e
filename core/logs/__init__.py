"""One run's log, whoever wrote it, and finding the runs in a folder."""
