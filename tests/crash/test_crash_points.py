"""`pytest tests/crash -s` prints the number of points of each test."""

import pytest

pytestmark = pytest.mark.timeout(600)


def test_a_kill_at_any_step_of_any_operation_loses_nothing(drive, kind):
    assert drive("operations", kind) > 1000


def test_a_kill_at_any_step_of_a_repair_loses_nothing(drive, kind):
    assert drive("rollback", kind) > 100


def test_a_kill_at_any_step_of_creation_leaves_the_name_usable(drive, kind):
    assert drive("creation", kind) > 10


def test_a_kill_while_unlinking_leaves_the_name_usable(drive, kind):
    assert drive("unlinking", kind) > 0


def test_a_failed_page_allocation_at_any_step_changes_nothing(drive, kind):
    assert drive("allocations", kind) > 3


def test_the_harness_sees_damage_when_the_journal_is_off(drive):
    assert drive("damaging_points", "StagingArea", True) == 0
    assert drive("damaging_points", "StagingArea", False) > 10
