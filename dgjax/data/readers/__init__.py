"""Each reader lists one kind of input as a manifest. `find` chooses the reader for a path."""
