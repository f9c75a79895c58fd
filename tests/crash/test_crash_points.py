"""`pytest tests/crash -s` prints the number of points of each test."""

import pytest

pytestmark = pytest.mark.timeout(360)


def test_a_kill_at_any_step_of_any_operation_loses_nothing(drive, kind):
    assert drive("operations", kind) > 200


def test_a_kill_at_any_step_of_a_broadcast_costs_the_other_subscribers_nothing(drive):
    assert drive("operations", module="broadcasts") > 400
    assert drive("allocations", module="broadcasts") > 1


def test_a_kill_at_any_step_of_an_insert_that_drops_does_both_or_neither(drive):
    assert drive("operations", module="dropping") > 300
    assert drive("allocations", module="dropping") > 1


def test_a_kill_while_filling_a_cache_or_building_a_list_tears_nothing_and_blocks_nobody(drive):
    assert drive("datasets") > 100


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_kill_at_any_step_of_a_server_leaves_no_request_unanswered(drive, batch_size):
    assert drive("server", batch_size, module="services") > 200


def test_a_kill_at_any_step_of_a_client_leaves_nothing_to_serve(drive):
    assert drive("client", module="services") > 100


def test_a_kill_at_any_step_of_a_repair_loses_nothing(drive, kind):
    assert drive("rollback", kind) > 20


def test_a_kill_at_any_step_of_creation_leaves_the_name_usable(drive, kind):
    assert drive("creation", kind) > 10


def test_a_kill_while_unlinking_leaves_the_name_usable(drive, kind):
    assert drive("unlinking", kind) > 0


@pytest.mark.parametrize("temporary", [None, True])
@pytest.mark.parametrize("kind", ["StagingArea", "MapStagingArea"])
def test_a_kill_at_any_step_of_a_runs_end_loses_nothing_and_leaves_nothing(drive, kind, temporary):
    assert drive("end_of_a_run", kind, temporary) > 100


def test_a_kill_at_any_step_of_taking_over_a_broken_run_leaves_it_broken_and_whole(drive):
    assert drive("taking_over_a_broken_run") > 10


def test_a_failed_page_allocation_at_any_step_changes_nothing(drive, kind):
    assert drive("allocations", kind) > 3


def test_the_harness_sees_damage_when_the_journal_is_off(drive):
    assert drive("damaging_points", "StagingArea", True) == 0
    assert drive("damaging_points", "StagingArea", False) > 10


def test_a_killed_clear_is_finished_even_behind_a_stopped_sweeper(drive):
    assert drive("clear_behind_a_stopped_sweeper") > 5


def test_a_victim_is_rolled_back_whichever_journal_it_has(drive):
    assert drive("every_journal", unit="journals") == 8


def test_a_peer_that_is_stopped_at_any_step_of_the_fast_path_is_named_and_hangs_nothing(drive):
    assert drive("stopped_on_the_fast_path") >= 8


def test_the_longest_transaction_leaves_room_in_the_journal(drive):
    assert 10 < drive("journal_headroom", unit="entries to spare") < 150


def test_every_waiter_is_woken_without_polling(drive):
    assert drive("without_polling", module="waking", unit="cases") == 80


def test_survivors_of_a_kill_sleep_for_less_than_a_second(drive):
    assert 0 < drive("longest_sleep_after_a_kill", module="waking", unit="ms") < 1000


@pytest.mark.parametrize("action", ["collect", "interrupt", "fork"])
def test_python_may_do_anything_at_any_point_of_a_call(drive, action):
    assert drive("every_point", action, module="reentry") > 100


def test_a_read_that_cannot_allocate_its_result_puts_the_element_back(drive):
    assert drive("failed_reads", module="reentry", unit="reads") == 4
