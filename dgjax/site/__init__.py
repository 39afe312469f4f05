"""A model at a new site."""
