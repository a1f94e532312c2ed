"""A program written against any release keeps working."""

import pytest
from public_surface import HEADER, c_facts, call_facts, facts, promised


def test_nothing_public_has_gone_or_changed_and_nothing_new_is_unrecorded():
    now = facts()
    assert sorted(promised() - now) == [], "released programs rely on these"
    assert sorted(now - promised()) == [], "if these are to stay, run public_surface.py"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("ferry_file_sync(ferry_file", "ferry_file_flush(ferry_file"),
        ("ferry_buffer_alloc(size_t size", "ferry_buffer_alloc(int size"),
        ("    uint32_t queue_depth;", "    uint32_t inserted, queue_depth;"),
        ("} ferry_segment;", "int appended; } ferry_segment;"),
        ("FERRY_OPEN_REPLACE = 1 << 3", "FERRY_OPEN_REPLACE = 1 << 5"),
    ],
)
def test_a_break_in_the_header_is_noticed(tmp_path, old, new):
    (altered := tmp_path / HEADER.name).write_text(HEADER.read_text().replace(old, new))
    assert {line for line in promised() if line.startswith("c ")} - set(c_facts(altered))


def test_a_break_in_a_signature_is_noticed_and_an_addition_is_none():
    def keeps(function):
        return set(call_facts("f", lambda a, b=1: 0)) <= set(call_facts("f", function))

    assert keeps(lambda a, b=1, *, c=2: 0)
    for broken in (lambda a: 0, lambda x, b=1: 0, lambda a, b=2: 0, lambda a, b=1, *, c: 0):
        assert not keeps(broken)
