"""The victims' settings on a miniature, which learns in seconds and overfits at full length."""

from metacloak.config.victims import VictimConfig

_SAMPLE_COUNT, _SAMPLING_STEPS, _MAX_CLASS_IMAGE_COUNT = 8, 5, 48


def scale_for_miniature(victim: VictimConfig) -> VictimConfig:
    """Return the recipe that `audit` and `bench` use for `victim` on a miniature.

    The values were chosen on clean images only, so that the choice cannot favor a cloak.
    """
    training = victim.training
    if training.textual_inversion:
        steps, learning_rate_factor = 150, 1
    elif training.trains_all_weights:
        steps, learning_rate_factor = 150, 6
    else:
        steps, learning_rate_factor = 100, 2
    return victim.apply_overrides(
        {
            "steps": steps,
            "pictures": _SAMPLE_COUNT,
            "sampling_steps": _SAMPLING_STEPS,
            "training.learning_rate": learning_rate_factor * training.learning_rate,
            "training.class_images": min(training.class_images, _MAX_CLASS_IMAGE_COUNT),
        }
    )
