"""`--enable-memory-saver`: SGLang asks whether it is idle, unmaps its pools, and then flushes."""

import torch
from in_process import Scheduler, configured, mha

from hiradix._transfer import executor
from hiradix.testing._manual_copies import ManualCopyEngine


def test_no_copy_touches_the_pools_once_they_may_be_unmapped(monkeypatch):
    monkeypatch.setenv("HIRADIX_PACK", "on")
    monkeypatch.setattr(executor, "CpuCopyEngine", ManualCopyEngine)
    with configured(enable_memory_saver=True):
        scheduler = Scheduler(pool := mha("cpu"))
        cache, request = scheduler.cache, scheduler.match(range(70))
        # These bytes do not pack, so their backup would be made again.
        pool.get_key_buffer(1).view(torch.uint8)[scheduler.admit(request)[32:48]] = torch.randint(
            256, (16, 2, 128), dtype=torch.uint8
        )
        scheduler.finish(request)
        engine, late = cache.runtime.executor.copy_engine, []
        assert engine.pending

        cache.wait_fenced_writes()
        assert not engine.pending
        submit = engine.submit
        monkeypatch.setattr(engine, "submit", lambda *copy: (late.append(copy), submit(*copy))[1])
        cache.reset()
        cache.check_hicache_events()
        assert late == []

        assert (scheduler.run(range(70)), scheduler.run(range(70))) == (0, 64)
