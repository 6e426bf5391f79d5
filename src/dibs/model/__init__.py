"""The nouns of dibs.

The command line imports `errors`, `limits`, `states`, `text` and `units`, so those use only the
standard library, and this file imports nothing.
"""
