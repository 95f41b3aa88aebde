"""Bugs in the front end that SGLang uses."""

from mutants.mutant import Mutant

_REQUESTS = "_planner.frontends.engine.requests:EngineRequests"
_STATES = "_planner.frontends.engine.states:EngineStates"
_STORAGE = "_planner.frontends.engine.storage:EngineStorage"
_DELETIONS = "_planner.frontends.engine.deletions:TenantDeletions"
_DEVICE = "_runtime.engine_device:EngineDevice"


def _mutant(place, right, wrong, layout=None):
    return Mutant(place, right, wrong, "engine", layout)


MUTANTS = {
    "engine": {
        "freed_page_written_under_its_backup": _mutant(
            f"{_REQUESTS}._follow_fence", "self._device.after_backup(fence)", "pass"
        ),
        "forward_overtakes_an_earlier_restore": _mutant(
            f"{_REQUESTS}.restore",
            "max(self.last_restore, request.hold.restore)",
            "self.last_restore or request.hold.restore",
        ),
        "retracted_request_counted_again": _mutant(
            f"{_REQUESTS}.admit", "request, again,", "request, False,"
        ),
        "retraction_ends_the_traced_request": _mutant(
            f"{_REQUESTS}.end", "if finished:", "if True:"
        ),
        "aborted_request_stays_in_the_trace": _mutant(
            f"{_REQUESTS}.abort", "self._planner.forget(name)", "pass"
        ),
        "freed_window_published": _mutant(
            f"{_REQUESTS}.checkpoint", "max(start, gone // size)", "start"
        ),
        "key_does_not_look_ahead": _mutant(
            f"{_REQUESTS}.checkpoint", "len(key.tokens) + ahead :", "len(key.tokens) :"
        ),
        "failed_restore_goes_unnoticed": _mutant(
            f"{_REQUESTS}.poll", "self._stop(hold.tip.error)", "pass"
        ),
        "reset_keeps_the_locks": _mutant(
            f"{_REQUESTS}.reset", "self._planner.release_all()", "pass"
        ),
        "reset_leaves_copies_running": _mutant(f"{_REQUESTS}.reset", "wait=True", "wait=False"),
        "hit_during_a_weight_update": _mutant(
            f"{_REQUESTS}.match", "self.storage.weights_are_changing", "False"
        ),
        "kv_outlives_its_weights": _mutant(
            f"{_STORAGE}.begin_weight_update", "self._planner.flush()", "pass"
        ),
        "storage_outlives_its_weights": _mutant(
            f"{_STORAGE}.begin_weight_update", "self._turn_off()", "pass"
        ),
        "deleted_tenant_stays_in_memory": _mutant(
            f"{_DELETIONS}.end", "self._planner.flush(Namespace(salt))", "pass"
        ),
        "deleted_tenant_stays_in_storage": _mutant(f"{_DELETIONS}.begin", "if switch", "if False"),
        "deleted_tenant_goes_on_writing": _mutant(
            f"{_REQUESTS}.match", "store=False", "store=True"
        ),
        "deleted_tenant_returns_from_the_queue": _mutant(
            f"{_REQUESTS}.admit", "first and outdated", "False"
        ),
        "row_keeps_its_freed_duplicates": _mutant(
            f"{_DEVICE}.share", "not np.array_equal(full, own.tables[FULL])", "False"
        ),
        "state_copied_before_its_restore": _mutant(
            f"{_STATES}.sources", "part.restore.id if part.restore else 0", "0", "state"
        ),
        "overwritten_snapshot_published": _mutant(
            f"{_STATES}.last_snapshot", "if finished and", "if False and", "state"
        ),
        "snapshot_of_rejected_drafts_published": _mutant(
            f"{_STATES}.last_snapshot", "tokens > most or ", "", "state"
        ),
        "refused_snapshot_leaks_its_slot": _mutant(
            f"{_STATES}.donate", "pages.free(c, handle)", "pass", "state"
        ),
    },
}
