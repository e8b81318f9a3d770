"""The stored inference graph, and running it over any number of images."""
