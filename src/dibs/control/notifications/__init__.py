"""Telling people what became of their jobs.

`notices` turns a turn's events into messages, which `outbox` commits with them. `postman` sends
those, outside any turn. `desk` has what people ask for.
"""
