from tests.gpuless.fixtures import device  # noqa: F401
