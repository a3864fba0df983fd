"""What the process gets from the operating system: time, threads and limits."""
