"""Bugs in the planner's records."""

from mutants.mutant import Mutant

_RADIX = "_planner.tree.radix:Radix"
_WRITER = "_planner.tree.writer:PartWriter"
_RESIDENCY = "_planner.residency:Residency"
_DEVICE = "_planner.owners.device:DeviceOwner"
_HOST_ONLY = "_planner.owners.host_only:HostOnlyOwner"
_EXPIRY = "_planner.expiry:Expiry"
_ARENA = "_planner.host_allocator:Arena"

MUTANTS = {
    "tree": {
        "split_hides_a_part_from_its_copy": Mutant(
            f"{_WRITER}.split", "user.parts.append(top)", "pass"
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
            f"{_WRITER}.join", "top.host[:-1] + seam + bottom.host[1:]", "bottom.host + top.host"
        ),
        "event_hashes_swapped": Mutant(
            f"{_RADIX}.join", "upper.notes + lower.notes", "lower.notes + upper.notes"
        ),
        "locks_ignored": Mutant(
            "_planner.tree.joining:_treated_alike", "top.locks == bottom.locks", "True"
        ),
        "crowd_cuts_into_the_window": Mutant(
            "_planner.tree.joining:shared_start", "page - page % step", "page + step"
        ),
    },
    "expiry": {
        "use_not_noted": Mutant(f"{_EXPIRY}.note_use", "if self.ttl else ()", "if 0 else ()"),
        "only_below_the_root": Mutant(
            f"{_EXPIRY}.expire", "nodes += node.children.values()", "pass"
        ),
        "held_prefix_goes": Mutant(f"{_EXPIRY}.expire", "not node.parts[FULL].locks", "True"),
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
            "max(self.copies.fence, part.backup.id)",
            "part.backup.id",
        ),
        "restore_ignores_the_fence": Mutant(
            f"{_RESIDENCY}.start_restore", "[self.copies.fence, ", "[0, "
        ),
        "restore_ends_before_its_backup": Mutant(
            "_planner.copies:CopyTracker.finish", "if copy.after and any(", "if False and any("
        ),
        "hold_waits_for_an_earlier_restore": Mutant(
            "_planner.holds:Holds._lock", "max(hold.restore, part.restore.id)", "part.restore.id"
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
