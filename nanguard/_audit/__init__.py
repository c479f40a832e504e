"""`audit`: what every operation of a step does with its dtype's range."""
