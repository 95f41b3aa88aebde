"""Bugs in the library's requests, steps and states."""

from mutants.mutant import Mutant

_RESIDENCY = "_planner.residency:Residency"
_SLOTS = "_planner.owners.state_slots:StateSlots"
_REQUESTS = "_planner.frontends.own.requests:Requests"

MUTANTS = {
    "engines": {
        "placeholders_published": Mutant(f"{_REQUESTS}.commit", "batch.tokens = tokens", "pass"),
        "long_answer_loses_its_table": Mutant(
            "_planner.owners.own:OwnOwner.grow",
            "np.resize(request.pages,",
            "np.resize(request.pages[1:],",
        ),
        "fork_lacks_the_last_page": Mutant(
            "_planner.owners.own:OwnOwner.copies_for", "if request.length %", "if 0 %"
        ),
        "fork_shares_its_tokens": Mutant(
            "_planner.planner:Planner.fork", "request.key.copy()", "request.key"
        ),
        "fork_starts_from_a_stale_state": Mutant(
            "_planner.owners.own:OwnOwner.copies_for", "if ours.source in ours.own", "if False"
        ),
        "fork_overtakes_a_backup": Mutant(
            "_library.lease:Lease._fork", "*requests.copies_before(())", "0, 0"
        ),
        "flush_spares_its_namespace": Mutant(
            "_planner.planner:Planner.flush", "or covers(namespace, label)", ""
        ),
        "step_said_to_fit": Mutant(
            "_planner.frontends.own.admission:Admission.for_step", "[1])", "[1][:0])"
        ),
    },
    "states": {
        "step_writes_the_state_that_it_reads": Mutant(
            f"{_SLOTS}.target", "slot != self.source and ", "", layout="state"
        ),
        "answer_overwrites_its_last_snapshot": Mutant(
            f"{_SLOTS}.target", " and slot != self.saved", "", layout="state"
        ),
        "snapshot_from_inside_a_page": Mutant(
            f"{_REQUESTS}._advance_states", "0 if within else page", "page", layout="state"
        ),
        "cancelled_step_moves_the_state": Mutant(
            f"{_REQUESTS}._advance_states", " if taken else ()", "", layout="state"
        ),
        "donated_slot_used_again": Mutant(
            f"{_REQUESTS}._snapshot", "slots.own.remove(slots.saved)", "pass", layout="state"
        ),
        "padding_follows_the_models_targets": Mutant(
            "_library.step.step:Step._write_states", "[:, 2]", "[:, 1]", layout="state"
        ),
        "source_unlocked_before_it_is_copied": Mutant(
            "_planner.planner:Planner.admit",
            "self.owner.admitted(request)",
            "self.slide(request, request.end * self.geometry.page_size + 1)",
            "engine",
            "state",
        ),
        "state_read_before_its_restore_ends": Mutant(
            f"{_RESIDENCY}.place", "pages, restore)", "pages, None)", "engine", "state-only"
        ),
        "snapshot_off_the_engines_grid": Mutant(
            "_planner.policy.retention:Retention.snapshots",
            "page - page % self._grid",
            "page",
            "engine",
            "state",
        ),
    },
}
