"""Replays a failed call to find where its NaN or Inf was born."""
