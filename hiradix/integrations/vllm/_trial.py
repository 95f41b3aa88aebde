"""The method that `hiradix doctor` adds to the workers of a server on trial."""

from hiradix.integrations._releases import trial


class WorkerExtension:
    def hiradix_overwrite(self) -> None:
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        executor = get_kv_transfer_group().worker.executor
        executor.synchronize()
        trial.overwrite(executor.memory.pools)
