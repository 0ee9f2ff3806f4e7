"""What one process holds: settings, threads, caches and memory."""
