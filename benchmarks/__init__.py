"""Speed and memory, as ratios to the bare step and beside the peers. Run `make bench`."""
