"""From wanted frames to a batch: plan, fetch, decode, output."""
