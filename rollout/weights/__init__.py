"""The way of new weights from the trainer's ranks to a generator's engine."""
