"""The services that deploy/compose.yaml defines."""

import yaml

from tests.support.paths import PROJECT_ROOT

SERVICES = yaml.safe_load((PROJECT_ROOT / "deploy/compose.yaml").read_text())["services"]


def get_service_command(service):
    """Return the entry point and command of `service`, with Compose's `$$` unescaped."""
    return [word.replace("$$", "$") for word in service["entrypoint"] + service["command"]]
