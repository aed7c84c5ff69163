"""What each step trains on: prompts are drawn, groups are judged, and the rest becomes a plan."""
