"""How much memory a run needs, by arithmetic on its settings and its model's config. No weight is read."""

GIB = 1 << 30
