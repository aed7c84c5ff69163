"""What a running job tells people: progress, the terminal's display and experiment trackers."""
