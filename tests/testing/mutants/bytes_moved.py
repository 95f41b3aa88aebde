"""Bugs in packing, checking, sharing and storing bytes."""

from mutants.mutant import Mutant

_RESIDENCY = "_planner.residency:Residency"
_CANARY = "_runtime.canary:Canary"

MUTANTS = {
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
        "namespace_not_in_the_tag": Mutant(
            "_transfer.device.checksum:page_hashes", "_digest(key.root)", "_digest(0)"
        ),
        "position_off_by_one": Mutant(f"{_CANARY}._findings", "position - 1 if", "position if"),
        "bad_page_served_again": Mutant(
            "_planner.planner:Planner.condemn", "self.radix.cut(below, page + 1)", "below"
        ),
    },
    "stages": {
        "copies_end_when_one_stage_sees_them_end": Mutant(
            "_runtime.pipeline:StageRuntime._finished",
            "wait=True, up_to=due",
            "wait=wait",
            "engine",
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
            f"{_RESIDENCY}._drop_host", "part.backup or part.guard", "part.backup", "host_only"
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
}
