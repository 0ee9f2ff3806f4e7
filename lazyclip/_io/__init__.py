"""Bytes: paths and URLs, local and remote sources, and the resume journal."""
