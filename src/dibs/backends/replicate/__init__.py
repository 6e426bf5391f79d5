"""Runs training configs as predictions on Replicate.

`provider` is the front door, and `attempt` is one prediction's life. The packer starts by importing
this package, so this file imports nothing.
"""
