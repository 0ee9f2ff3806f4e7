"""Who needs each segment of a recording, and deleting the rest."""
