import errno

import pytest

from metacloak import errors
from metacloak.dependencies import import_extra
from metacloak.web.task_errors import describe_exception


def chain_errors(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("exception", "expected_kind", "expected_message"),
    [
        (errors.InputError("a.png is small.", hint="Set `radius`."), "input", "a.png is small."),
        (errors.InputError("`max_size` must be 16."), "input", "These photos or settings"),
        (errors.ModelError("m has no UNet.", hint="Set `model`."), "model", "m has no UNet."),
        (chain_errors(errors.ModelError("KeyError"), KeyError()), "model", "A model could not be"),
        (
            chain_errors(errors.ModelError("x"), errors.DownloadError("ConnectError")),
            "download",
            "A model could not be downloaded.",
        ),
        (
            chain_errors(errors.ModelError("x"), errors.MetricUnavailableError("y")),
            "metric",
            "The model that rates",
        ),
        (errors.OutOfMemoryError("x", hint="Use `device`."), "memory", "This computer ran out"),
        (errors.DeviceError("AcceleratorError"), "device", "The graphics card"),
        (OSError(errno.ENOSPC, "No space left"), "file", "A file could not be read or written: No"),
        (chain_errors(KeyError("x"), OSError()), "internal", "MetaCloak ran into a bug."),
    ],
)
def test_describe_exception_words_error_by_type(exception, expected_kind, expected_message):
    error = describe_exception(exception)
    assert error.kind == expected_kind and error.message.startswith(expected_message)
    assert not [text for text in ("`", "--", "Error") if text in error.message + error.advice]


def test_describe_exception_gives_install_command():
    with pytest.raises(errors.MissingDependencyError) as raised:
        import_extra("metacloak_absent_module", "quality")
    assert describe_exception(raised.value).advice.endswith("pip install piq")
