"""Sequences in which the machine has found a bug."""

import json

import pytest

from hiradix import Namespace
from hiradix._planner.recording.file import TraceFile
from hiradix.testing import LAYOUTS, Machine, Setup


def test_a_restore_of_pages_without_bytes_reaches_a_router():
    setup = Setup(LAYOUTS["swa-only"], (14, 8), 3072, owner="engine", bigrams=True, eviction="lru")
    with Machine(setup) as machine:
        machine.acquire(grow=1748, token=1)
        machine.forward()
        machine.share_two_restores()
        machine.events()
        machine.acquire(grow=2)
        machine.acquire(base=3)
        machine.events()
        assert machine._driver.clients[-1].hit


def test_pages_are_lent_above_a_ghost():
    options = {"ranks": 2, "chunked": True, "identical": True, "eager": True, "queues": True}
    setup = Setup(
        LAYOUTS["packed"], (12, 11), 86553, "raise", pack=True, owner="host_only", **options
    )
    with Machine(setup) as machine:
        for rule, arguments in [
            ("come_back", {"chunk": 233}),
            ("forward", {}),
            ("come_back", {"base": 2, "token": 3}),
            ("trail", {"token": 1}),
            ("forward", {}),
            ("round_trip", {"pages": 1, "style": 1}),
            ("come_back", {}),
            ("come_back", {"chunk": 1801}),
            ("twins", {"base": 3}),
            ("answer", {"base": 2, "windows": 2}),
            ("crowd", {"grow": 1081, "rounds": 1}),
        ]:
            getattr(machine, rule)(**arguments)
            machine.check()
            machine.backup()
        assert machine._driver.cache.stats().host_evicted_pages


def test_a_fetch_that_ends_while_a_restore_waits_does_not_lengthen_its_hit():
    options = {"ranks": 2, "chunks": 2, "bigrams": True, "identical": True, "span": 2}
    with Machine(
        Setup(LAYOUTS["window-1"], (22, 6, 7), 26880, owner="engine", **options)
    ) as machine:
        for draft in (1, 6):
            machine.come_back()
            machine.forward(draft=draft)
            machine.release()
        machine.come_back_from_storage(token=1)
        machine.come_back()
        machine.forward(draft=2)
        machine.release()
        machine.come_back_from_storage()
        machine.come_back()
        machine.flush_under_read()
        machine.prefetch()
        machine.come_back(chunk=10460)
        machine.forward()
        machine.release()
        machine.come_back()
        client = machine._driver.clients[-1]
        assert 0 < client.hit < machine._driver.cache.match(client.prompt, client.namespace).hit


def test_a_prefetch_with_a_call_inside_it_begins_a_wait():
    setup = Setup(LAYOUTS["state-only"], pages=(20, 30), host_bytes=2304, record=True, eager=True)
    with Machine(setup) as machine:
        machine.acquire(grow=23)
        machine.release()
        machine.acquire(grow=7997)
        machine.forward()
        machine.forward(draft=1)
        machine.reenter(call=20, line=742)
        machine.release()
        machine.forward()
        machine.reenter()
        machine.release()
        machine.reenter(call=19)
        machine.release()
        machine.serve(decode=1, space=7)
        machine.twins(together=1, base=3, grow=5412, padded=1)


@pytest.fixture
def written(monkeypatch):
    """The lines that recorders have handed to their files."""
    lines, write = [], TraceFile.write

    def note(file, line):
        lines.append(json.loads(line))
        write(file, line)

    monkeypatch.setattr(TraceFile, "write", note)
    return lines


def recording(owner, **options):
    return Machine(Setup(LAYOUTS["hybrid"], (20, 20), 1 << 15, owner=owner, record=True, **options))


@pytest.mark.parametrize(("bigrams", "waited"), [(False, None), (True, 1)])
def test_only_with_bigrams_is_the_last_token_no_part_of_a_waiting_prompt(bigrams, waited, written):
    with recording("engine", bigrams=bigrams, queues=True) as machine:
        machine._driver.announce([4, 5, 6], Namespace())
        for tokens in ([9, 9], [4, 5, 7]):
            machine._serve(machine._admit(tokens, Namespace(), 0), 0, 0, token=0, style=0)
    assert [line.get("waited") for line in written[1:3]] == [None, waited]


def test_a_token_that_was_sampled_before_an_interrupt_may_be_recorded(written):
    with recording("host_only", faults=True) as machine:
        driver, client = machine._driver, machine._admit([4], Namespace(), 0)
        machine._forward([client], 0, 0, token=0, style=0)
        driver._frontend.advance = driver._frontend.save  # It extends the key at once.
        machine._prepare([client], 0, token=0, style=0)
        driver.spent = True  # As after an interrupt, the step is never committed.
        machine._audit()
    assert (client.tokens, written[1]["output_length"]) == ([4], 1)


def test_an_interrupt_after_the_first_write_leaves_one_run_of_requests(written, monkeypatch):
    write = TraceFile.write

    def write_and_stop(file, line):
        monkeypatch.setattr(TraceFile, "write", write)
        write(file, line)
        raise KeyboardInterrupt

    with recording("engine", faults=True) as machine:
        machine.acquire()
        machine.forward()
        monkeypatch.setattr(TraceFile, "write", write_and_stop)
        with pytest.raises(KeyboardInterrupt):
            machine.release()
        machine._driver.intrusions["interrupts"] += 1
        machine._driver.spent = True
        machine._audit()
    assert ["hiradix_trace" in line for line in written[:2]] == [True, True]


def test_an_interrupt_at_any_line_of_a_refused_acquire_leaves_the_cache_usable():
    """Python 3.12 has a line event as the refusal reaches the `with` of the cache's lock."""
    for line in range(2000):
        with Machine(Setup(LAYOUTS["full-only"], (2,), faults=True)) as machine:
            machine.acquire(grow=5)
            machine.acquire(grow=5)
            machine.interrupt(which=2, line=line)
        if not machine.totals["interrupts"]:
            break
    assert line > 100 and machine.totals["requests"] == 2
