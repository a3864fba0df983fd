"""One job, from its arguments to its record."""
