"""Bugs in the front end that vLLM uses, and in its workers."""

from functools import partial

from mutants.mutant import Mutant

_PACKAGE = "_planner.frontends.host_only"
_FRONTEND, _COPIES = f"{_PACKAGE}.frontend:HostOnlyFrontend", f"{_PACKAGE}.copies:OrderedCopies"
_WORKER = "_runtime.host_only_worker:HostOnlyWorker"
_mutant = partial(Mutant, owner="host_only")

MUTANTS = {
    "host-only front end": {
        "reused_source_raises_no_fence": _mutant(
            f"{_COPIES}.fence_reused_sources", "max(self._fence, id_)", "self._fence"
        ),
        "reset_raises_no_fence": _mutant(f"{_COPIES}.let_go", "*retaining]", "0]"),
        "first_report_ends_a_copy": _mutant(
            f"{_PACKAGE}.reports:Reports.complete", "== self._workers", "== 1"
        ),
        "members_not_side_by_side": _mutant(
            f"{_PACKAGE}.bundles:BlockTables.for_workers",
            ".ravel()",
            '.ravel("F")',
            layout="groups",
        ),
        "hit_past_the_servers_limit": _mutant(f"{_FRONTEND}._look_up", "request.limit", "None"),
        "zeroed_sources_kept": _mutant(f"{_FRONTEND}.reset", "and zeroes_blocks", "and False"),
        "admitted_again_with_its_old_life": _mutant(
            f"{_FRONTEND}.admit", " or request.preemptions != preemptions", ""
        ),
        "preemption_ends_the_new_life": _mutant(
            f"{_FRONTEND}.preempt", "request.preemptions != preemptions", "True"
        ),
        "drafts_saved": _mutant(
            f"{_FRONTEND}.save", "min(reached, len(request.key.tokens))", "reached"
        ),
        "state_saved_unchecked": _mutant(
            f"{_FRONTEND}._save_states",
            "request.holds_state(page, states[page])",
            "states[page]",
            layout="state",
        ),
        "failed_load_served_again": _mutant(
            f"{_FRONTEND}._end_copy",
            "self.planner.condemn(load.tip, position // self._size, error)",
            "pass",
        ),
        "hit_while_in_doubt": _mutant(f"{_FRONTEND}.match", "if self._doubt:", "if False:"),
        "new_weights_keep_the_host": _mutant(f"{_FRONTEND}.take_answers", "self.flush()", "pass"),
        "old_write_sent_under_the_new_name": _mutant(
            f"{_FRONTEND}.take_answers", "self._fail_unsent_plans()", "pass"
        ),
        "outdated_request_cached": _mutant(
            f"{_FRONTEND}._outdate", "outdated = True", "outdated = False"
        ),
        "reset_keeps_adapters": _mutant(
            f"{_FRONTEND}.reset", "self.planner.flush(Namespace(adapter=name))", "pass"
        ),
        "reloaded_adapter_cached": _mutant(
            f"{_PACKAGE}.staleness:Staleness.load_adapter", "self._stale_adapters.add(name)", "pass"
        ),
        "former_encoding_cached": _mutant(
            f"{_FRONTEND}.take_answers", "self._staleness.weights_changed()", "pass"
        ),
        "replaced_adapter_keeps_its_name": _mutant(
            f"{_PACKAGE}.adapters:Adapters.doubt", "self._ask(adapter)", "pass"
        ),
        "deleted_tenant_kept_on_the_host": _mutant(
            f"{_FRONTEND}.delete_tenant", "self.planner.flush(namespace)", "pass"
        ),
        "deleted_tenants_requests_cached": _mutant(
            f"{_FRONTEND}.delete_tenant", "request.key.root[0] == salt", "False"
        ),
        "tenant_cached_during_its_deletion": _mutant(
            f"{_PACKAGE}.deletions:Deletions.begin", "self.barred.add(salt)", "pass"
        ),
        "forward_passes_the_fence": _mutant(
            f"{_WORKER}.before_forward", "if batch.fence:", "if False:"
        ),
        "backup_before_its_forward": _mutant(
            f"{_WORKER}.before_forward", " and order.plan.id <= batch.fence", ""
        ),
    },
}
