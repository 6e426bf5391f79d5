"""Runs training configs as predictions on Replicate.

`provider` is what control calls, and `attempt` runs one prediction. Even a server without a cloud
imports `options`, so this file imports nothing.
"""
