"""What nanguard knows of the jits of other libraries: one adapter for each."""
