"""Documents in: files here or in an object store, the Hub and the standard library."""
