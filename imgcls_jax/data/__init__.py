"""From a name or a path to arrays: one module a source, then decoding, caching and splitting."""
