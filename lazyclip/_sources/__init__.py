"""What an address opens to: a file, a recording, depth, or images in a table."""
