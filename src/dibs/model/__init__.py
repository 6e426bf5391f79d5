"""The nouns of dibs.

The modules that the command line imports, such as `errors`, `options`, `states`, `text` and
`units`, use only the standard library, and this file imports nothing.
"""
