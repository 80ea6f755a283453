import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if "fp8" in item.path.parts:
            item.add_marker(pytest.mark.filterwarnings("ignore:this device has no FP8"))
