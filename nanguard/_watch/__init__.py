"""`watch`: runs a step behind the screen, and acts when it trips."""
