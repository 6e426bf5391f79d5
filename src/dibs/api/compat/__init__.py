"""The routes that SimpleTuner's clients use. Their oddities stay in this folder."""

from dibs.api.compat import cloud, queue, system

HANDLERS = [*queue.HANDLERS, *cloud.HANDLERS, *system.HANDLERS]
