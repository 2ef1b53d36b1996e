import pytest


@pytest.fixture
def save_image(tmp_path, make_image):
    """Return a function that saves a test image under `tmp_path` and returns its path."""

    def save_test_image(name, seed=0, size=(80, 64), **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        make_image(*size, seed).save(path, **options)
        return path

    return save_test_image
