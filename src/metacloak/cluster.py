"""The public hook for nodes that are started with `ray start`."""

from typing import Any

from metacloak.evaluation.ray_privacy import apply_node_settings


def configure_node(parameters: Any, head: bool) -> None:
    """Prevent a Ray node from contacting any host outside its cluster.

    `ray start` calls this if `RAY_START_HOOK` is `metacloak.cluster.configure_node`.

    Args:
        parameters: The node's `RayParams`, which are modified.
        head: Whether the node is the head. Every node gets the same settings.
    """
    apply_node_settings(parameters)
