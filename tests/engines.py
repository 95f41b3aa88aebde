"""Every copy engine, and every path through the extension, as test parameters."""

import functools

import pytest

from hiradix._transfer.cuda_copy_engine import CudaCopyEngine, Tuning
from hiradix._transfer.torch_copy_engine import TorchCopyEngine
from hiradix.testing._manual_copies import ManualCopyEngine


def on_gpu(name, engine):
    return pytest.param("cuda", engine, marks=pytest.mark.gpu, id=name)


def tuned(**tuning):
    return functools.partial(CudaCopyEngine, tuning=Tuning(**tuning))


ENGINES = pytest.mark.parametrize(
    ("where", "engine"),
    [
        pytest.param("cpu", None, id="cpu"),
        pytest.param("cpu", ManualCopyEngine, id="manual"),
        on_gpu("torch", TorchCopyEngine),
        on_gpu("kernel", tuned(dma_bytes=1 << 40)),
        on_gpu("dma", tuned(dma_bytes=0)),
        on_gpu("dma-in-waves", tuned(dma_bytes=0, staging_bytes=16384, wave_bytes=1)),
        on_gpu("mixed", tuned(dma_bytes=512, staging_bytes=8192, wave_bytes=20000)),
        on_gpu("mixed-large", tuned(dma_bytes=6000, staging_bytes=65536, wave_bytes=200000)),
    ],
)
