"""One-line bugs, as edits to the source of a function. They reach lines that no wrapper can."""

import gc
import inspect
from importlib import import_module
from types import CodeType, FunctionType
from typing import NamedTuple


class Mutant(NamedTuple):
    """`place` is `module:qualified.name`. It is run under `owner`, on one `layout` or all."""

    place: str
    right: str
    wrong: str
    owner: str = "own"
    layout: str | None = None

    def install(self, monkeypatch):
        path, name = self.place.split(":")
        module = import_module(f"hiradix.{path}")
        text = inspect.getsource(module)
        original = _code_of(name, text, module.__file__)
        source = inspect.getsource(original)
        assert source.count(self.right) == 1, f"{self.place} has changed"
        edited = text.replace(source, source.replace(self.right, self.wrong))
        code = _code_of(name, edited, module.__file__)
        # A decorator's inner function exists once for each function that it wraps.
        functions = [f for f in gc.get_objects() if type(f) is FunctionType]
        functions = [f for f in functions if f.__code__ == original]
        assert functions
        for function in functions:
            monkeypatch.setattr(function, "__code__", code)


def _code_of(name, text, file):
    code = compile(text, file, "exec")
    for part in name.split("."):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == part)
    return code


_RADIX, _RESIDENCY = "_planner.tree.radix:Radix", "_planner.residency:Residency"
_DEVICE, _HOST_ONLY = (
    "_planner.owners.device:DeviceOwner",
    "_planner.owners.host_only:HostOnlyOwner",
)
_SLOTS, _REQUESTS = (
    "_planner.owners.state_slots:StateSlots",
    "_planner.frontends.own.requests:Requests",
)
_ARENA, _CANARY = "_planner.host_allocator:Arena", "_runtime.canary:Canary"

MUTANTS = {
    "engines": {
        "placeholders_published": Mutant(f"{_REQUESTS}.commit", "batch.tokens = tokens", "pass"),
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
            "_library.context:Context.fork", "self.requests.planner.ledger.fence", "0"
        ),
        "flush_spares_its_namespace": Mutant(
            "_planner.planner:Planner.flush", "or covers(namespace, label)", ""
        ),
        "step_said_to_fit": Mutant(
            "_planner.frontends.own.admission:Admission.for_step", "[1])", "[1][:0])"
        ),
    },
    "tree": {
        "split_hides_a_part_from_its_copy": Mutant(
            "_planner.tree.radix:_split_part", "user.parts.append(top)", "pass"
        ),
        "split_repeats_host_pages": Mutant(
            "_base.plans.copies:split_extents", "extent.piece(taken, ", "extent.piece(0, "
        ),
        "split_revives_a_dead_node": Mutant(
            f"{_RADIX}._split", "= lower.dead, lower.error,", "= False, None,"
        ),
        "child_of_a_dead_node_lives": Mutant(
            f"{_RADIX}.descend", "child.dead, child.error = node.dead, node.error", "pass"
        ),
        "lookup_passes_a_fork": Mutant(f"{_RADIX}.lookup", "limit = end\n", "pass\n"),
        "gap_in_a_window_overlooked": Mutant(
            f"{_RADIX}.resumable", "first < min(node.end, end)", "first + 1 < min(node.end, end)"
        ),
    },
    "joins": {
        "host_pages_swapped": Mutant(
            f"{_RADIX}.join", "top.host[:-1] + seam + bottom.host[1:]", "bottom.host + top.host"
        ),
        "event_hashes_swapped": Mutant(
            f"{_RADIX}.join", "upper.notes + lower.notes", "lower.notes + upper.notes"
        ),
        "locks_ignored": Mutant(
            "_planner.tree.joining:_same_state", "top.locks == bottom.locks", "True"
        ),
        "crowd_cuts_into_the_window": Mutant(
            "_planner.tree.joining:shared_start", "page - page % step", "page + step"
        ),
    },
    "keys": {
        "tokens_cut_to_32_bits": Mutant(
            "_base.keys:_from_array", "ascontiguousarray(array,", "ascontiguousarray(array % 2**32,"
        ),
        "adapter_ignored": Mutant("_base.keys:Key.__init__", "namespace.adapter)", "None)"),
        "empty_salt_is_none": Mutant(
            "_base.keys:Key.__init__", "(namespace.salt,", "(namespace.salt or None,"
        ),
        "callers_array_kept": Mutant(
            "_base.keys:Key.own_tokens", "self.tokens = self._buffer", "pass"
        ),
        "first_bigram_token_ignored": Mutant(
            "_base.keys:Key.__init__", "tokens[:lookahead].tobytes()", "b''", "engine"
        ),
        "media_not_shifted_with_bigrams": Mutant(
            "_base.keys:Key.__init__", "m.position - lookahead", "m.position", "engine"
        ),
        "media_at_a_page_start_missed": Mutant(
            "_base.keys:Key.media_in", "start <= m", "start < m"
        ),
    },
    "owners": {
        "duplicate_window_leaks": Mutant(
            f"{_DEVICE}._adopt", "self.pages.free(part.component, ours)", "pass"
        ),
        "restore_evicts_its_own_hit": Mutant(f"{_DEVICE}.fill", "self.holds.take(hold)", "pass"),
        "pages_of_a_stale_step_reused": Mutant(
            "_planner.owners.own:OwnOwner.withhold", "free_list.remove(handles)", "pass"
        ),
        "evicted_pages_not_handed_back": Mutant(
            "_runtime.slots:EnginePages.allocate", "self.flush()", "pass", "engine"
        ),
        "restore_into_the_wrong_blocks": Mutant(
            f"{_HOST_ONLY}.fill", "max(0, first - start) :", ": hold.tip.end - first", "host_only"
        ),
        "freed_block_saved": Mutant(f"{_HOST_ONLY}.published", "and ours[0]", "", "host_only"),
    },
    "arena": {
        "hole_given_twice": Mutant(f"{_ARENA}.allocate", "if offset != self._next", "if True"),
        "chunks_overlap": Mutant(f"{_ARENA}.__init__", "shape.chunk_bytes", "shape.plane_bytes"),
        "merged_hole_stays": Mutant(f"{_ARENA}.release", "self._remove(start)", "pass"),
        "pages_freed_under_their_backup": Mutant(
            f"{_RESIDENCY}._drop_host", "user.abandoned.extend(", "self.arena.release("
        ),
    },
    "translation": {
        "twins_window_not_linked": Mutant(
            f"{_DEVICE}._adopt", "self.pages.link(part.component, node.full_pages, ours)", "pass"
        ),
        "unlink_undoes_a_new_link": Mutant(f"{_DEVICE}.take", "self._free_vacated()", "pass"),
        "evicted_window_stays_linked": Mutant(
            f"{_DEVICE}._free_vacated", "self.pages.unlink(component, full)", "pass", "engine"
        ),
        "twins_own_link_stays": Mutant(
            f"{_DEVICE}._adopt", "self.pages.unlink(part.component, our_full)", "pass", "engine"
        ),
    },
    "fences": {
        "fence_goes_back": Mutant(
            f"{_RESIDENCY}._drop_device",
            "max(self._ledger.fence, part.backup.id)",
            "part.backup.id",
        ),
        "restore_ignores_the_fence": Mutant(
            f"{_RESIDENCY}.start_restore", "[self._ledger.fence, ", "[0, "
        ),
        "restore_ends_before_its_backup": Mutant(
            "_planner.copies:Ledger.finish", "if copy.after and any(", "if False and any("
        ),
        "hold_waits_for_an_earlier_restore": Mutant(
            "_planner.holds:Holds._lock", "max(hold.restore, part.restore.id)", "part.restore.id"
        ),
    },
    "codec": {
        "last_word_over_the_stride_unreported": Mutant(
            "_planner.packing:Packing.overflowed",
            "over = ours >",
            "over = ours - 4 >",
            layout="packed-fp8",
        ),
        "zero_takes_the_base": Mutant(
            "_transfer.codec:_join", ".masked_fill(steps == _ZERO, 0)", "", layout="packed"
        ),
        "piece_keeps_the_first_spill": Mutant(
            "_base.plans.copies:Extent.piece", "first * spill_stride", "0", layout="packed-blocks"
        ),
        "later_block_read_from_the_first": Mutant(
            "_transfer.codec:_unpack",
            "words[:, : len(present) - 1].long()",
            "words[:, : len(present) - 1].long() * 0 + len(present)",
            layout="packed-blocks",
        ),
    },
    "canary": {
        "last_buffer_unchecked": Mutant(
            f"{_CANARY}._queue_check", "found != expected", "(found != expected)[:, :-1]"
        ),
        "second_span_misread": Mutant(
            f"{_CANARY}._findings", "first += len(rows)", "pass", layout="page-1"
        ),
        "position_off_by_one": Mutant(f"{_CANARY}._findings", "position - 1 if", "position if"),
        "bad_page_served_again": Mutant(
            "_planner.planner:Planner.condemn", "self.radix.cut(below, page + 1)", "below"
        ),
    },
    "stages": {
        "copies_end_when_one_stage_sees_them_end": Mutant(
            "_runtime.stages:StageRuntime._finished", "wait=True, up_to=due", "wait=wait", "engine"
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
            f"{_RESIDENCY}.place", "pages, restore\n", "pages, None\n", "engine", "state-only"
        ),
        "snapshot_off_the_engines_grid": Mutant(
            "_planner.policy.retention:Retention.snapshots",
            "page - page % self._grid",
            "page",
            "engine",
            "state",
        ),
    },
    "shared arena": {
        "restore_overtakes_another_ranks_backup": Mutant(
            "_planner.planner:Planner.__init__",
            " or sharers_of(layout) != ALONE",
            "",
            layout="page-1",
        ),
        "state_taken_for_identical": Mutant(
            "_base.plans.host_pages:PageFormat._of",
            "(b.sharded or component.state)",
            "b.sharded",
            layout="state",
        ),
        "only_our_planes_restored": Mutant(
            "_base.plans.host_pages:PageFormat._of",
            "all(item.sharded for",
            "any(item.sharded for",
            layout="two-windows",
        ),
    },
    "storage": {
        "checksum_ignored": Mutant(
            "_storage.encoding:open_sealed",
            " or data[:_CHECKED].tobytes() != _MAGIC + checksum",
            "",
        ),
        "another_object_accepted": Mutant(
            "_storage.encoding:open_sealed", "found != expected or ", ""
        ),
        # Of both the digest and the tags, as either keeps tenants apart.
        "salt_left_out": Mutant(
            "_base.plans.objects:Chain.__init__",
            "self.span,",
            "key = key.copy(); key.root = 0, 0; self.span,",
        ),
        "pages_freed_under_their_write": Mutant(
            f"{_RESIDENCY}._drop_host", "part.backup or part.pin", "part.backup", "host_only"
        ),
        "write_overtakes_its_backup": Mutant(
            "_planner.storage_tier.saves:Saves._write_what_is_right",
            "oldest <= batch.copy",
            "False",
        ),
        "read_outlives_a_flush": Mutant(
            "_planner.storage_tier.fetches:Fetches._arrived", " or fetch.flushed", ""
        ),
        **{
            f"new_weights_keep_the_name_under_{owner}": Mutant(
                "_storage.executor:StorageExecutor.rename", "name(model)", 'name("a")', owner
            )
            for owner in ("engine", "host_only")
        },
        "late_answer_lands": Mutant("_storage.tasks:Tasks._arena", "if self.abandoned", "if False"),
        "overflow_of_a_read_ignored": Mutant(
            "_planner.storage_tier.fetches:Fetches._arrived",
            "(extents, overflowed)",
            "(extents, ())",
            layout="packed",
        ),
    },
    "scope": {
        "broken_scope_runs_again": Mutant(
            "_planner.scope:operation.scoped",
            "scope.broken = scope.open",
            "scope.open = False",
            "engine",
        ),
    },
}
