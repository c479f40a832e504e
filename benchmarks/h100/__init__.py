"""What a guard costs on an H100, as far as XLA's GPU compiler shows with no device.

`model` builds an abstract training step, `contenders` guards it and compiles it, and `costs` reads
the optimised program. Nothing runs, so every time is an estimate.
"""
