"""Who may start, and when. Nothing here awaits."""
