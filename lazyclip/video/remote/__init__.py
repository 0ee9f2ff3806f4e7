"""Videos behind URLs, read by byte range. fsspec is imported only when a URL is first used."""
