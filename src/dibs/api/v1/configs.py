"""The named training configs that the server holds."""

from typing import Any

from litestar import get
from litestar.params import FromPath
from msgspec import Struct

from dibs.api.call import Call, Routes
from dibs.model.people import Level

_CONFIG = "/api/v1/configs/{name:str}"


class NamedConfig(Struct):
    name: str
    config: dict[str, Any]


class ConfigCheck(Struct):
    valid: bool
    errors: list[str]
    warnings: list[str]


@get(_CONFIG, summary="A named config", tags=["configs"])
async def named_config(request: Call, name: FromPath[str]) -> NamedConfig:
    return NamedConfig(name, await request.service.submissions.named_config(request.user, name))


@get(_CONFIG + "/check", summary="What is wrong with a named config", tags=["configs"])
async def check_config(request: Call, name: FromPath[str]) -> ConfigCheck:
    errors, warnings = await request.service.submissions.validate_config(request.user, name)
    return ConfigCheck(not errors, errors, warnings)


ROUTES: Routes = {Level.VIEWER: [named_config, check_config]}
