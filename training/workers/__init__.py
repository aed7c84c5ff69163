"""The driver's handles on its workers: the run's cluster, the failure policy, generators, trainer and weight sync."""
