"""A site's Pod template: reading, checking and merging it."""
