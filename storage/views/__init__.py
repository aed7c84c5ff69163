"""How people look at a run: in a terminal, in a notebook's cell and in a report."""
