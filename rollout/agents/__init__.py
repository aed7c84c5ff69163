"""Episodes: an agent talks to the model, and to tools and an environment if it has them."""
