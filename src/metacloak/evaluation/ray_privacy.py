"""Every setting that prevents Ray from contacting a host outside its own cluster.

Ray has no public option for some of them, so this module replaces private attributes. If a release
renames one, Ray fails to start. Review this module before raising the upper bound on Ray's version.
"""

import os
import secrets
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any

_LOOPBACK_ADDRESS = "127.0.0.1"
_NODE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    # On every platform, this stops Ray's agents from looking up their route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Prestarted workers lack the tasks' environment variables, so they would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_NO_TPU_RESOURCES = {"TPU": 0}
"""Ray queries Google's metadata server about any device that it detects as a TPU."""


def get_local_environment() -> dict[str, str]:
    """Return the environment variables of a local Ray, with a new authentication token.

    Listening on loopback excludes other machines, and the token excludes other local users.
    """
    return _NODE_ENVIRONMENT | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}


def get_local_init_options() -> dict[str, Any]:
    """Return the keywords of `ray.init` for a local Ray."""
    return {"include_dashboard": False, "resources": dict(_NO_TPU_RESOURCES)}


def apply_node_settings(parameters: Any) -> None:
    """Permanently configure this `ray start` process, and its `RayParams` in `parameters`."""
    os.environ.update(_NODE_ENVIRONMENT)
    parameters.node_ip_address = parameters.node_ip_address or _LOOPBACK_ADDRESS
    parameters.resources |= _NO_TPU_RESOURCES
    parameters.ray_client_server_port = None
    for path, value in _get_node_replacements(parameters.node_ip_address).items():
        _replace_attribute(path, value)


@contextmanager
def use_driver_settings() -> Generator[None]:
    """Replace Ray's private attributes in this process, and restore them on exit."""
    replacements = _get_node_replacements(_LOOPBACK_ADDRESS)
    # Under `uv run`, Ray would upload the working directory and install packages on each node.
    replacements["ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = False
    with ExitStack() as stack:
        for path, value in replacements.items():
            original_value = _replace_attribute(path, value)
            stack.callback(_replace_attribute, path, original_value)
        yield


def _get_node_replacements(node_address: str) -> dict[str, object]:
    """Return the new value of each private attribute, by `owner:attribute`."""
    return {
        # Even with the dashboard and usage statistics disabled, the API server queries the metadata
        # servers of three clouds, and after `ray start` it reports that statistics are disabled.
        "ray._private.node.Node:start_api_server": lambda *_, **__: None,
        # The monitor is the autoscaler, which serves metrics.
        "ray._private.node.Node:start_monitor": lambda *_: None,
        # Ray derives its address from the route to 8.8.8.8, and substitutes that for 127.0.0.1.
        "ray._private.services:node_ip_address_from_perspective": lambda _: node_address,
    }


def _replace_attribute(path: str, value: object) -> object:
    """Set the attribute `path`, and return its old value. Raise `AttributeError` if it has none."""
    owner_name, _, attribute_name = path.partition(":")
    owner = resolve_name(owner_name)
    original_value = getattr(owner, attribute_name)
    setattr(owner, attribute_name, value)
    return original_value
