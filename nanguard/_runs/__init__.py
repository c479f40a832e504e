"""What nanguard remembers of a training run, and the way back to an earlier state of it."""
