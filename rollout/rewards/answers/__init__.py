"""How `math` judges a reply: find its one final answer, spell that in a standard way, and compare it."""
