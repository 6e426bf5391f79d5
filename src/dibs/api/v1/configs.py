"""The named training configs that the server holds."""

from typing import Any

from litestar.params import FromPath
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.routes import Routes

_CONFIG = "/api/v1/configs/{name:str}"

routes = Routes("configs")


class NamedConfig(Struct):
    name: str
    config: dict[str, Any]


class ConfigCheck(Struct):
    valid: bool
    errors: list[str]
    warnings: list[str]


@routes.get(_CONFIG, "A named config")
async def named_config(request: Call, name: FromPath[str]) -> NamedConfig:
    return NamedConfig(name, await request.service.submissions.named_config(request.user, name))


@routes.get(_CONFIG + "/check", "What is wrong with a named config")
async def check_config(request: Call, name: FromPath[str]) -> ConfigCheck:
    errors, warnings = await request.service.submissions.validate_config(request.user, name)
    return ConfigCheck(not errors, errors, warnings)
