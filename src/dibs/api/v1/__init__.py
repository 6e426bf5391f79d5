"""The native API."""

from dibs.api.v1 import jobs, service

HANDLERS = [*jobs.HANDLERS, *service.HANDLERS]
