"""Scratch space, for the tests in python/ and gpu/."""

import shutil

import pytest


@pytest.fixture
def tmp_path(tmp_path):
    """Removed after each test, because some fill it with gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.bin"
