"""Where data lives while a job runs, and how it moves between files, the host and a device."""
