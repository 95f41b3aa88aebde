"""Every copy engine, and every path through the extension, as test parameters."""

import functools

import pytest

from hiradix._transfer.cuda_engine import CudaEngine, Tuning
from hiradix._transfer.torch_engine import TorchEngine
from hiradix.testing._engine import ManualEngine


def on_gpu(name, engine):
    return pytest.param("cuda", engine, marks=pytest.mark.gpu, id=name)


def tuned(**tuning):
    return functools.partial(CudaEngine, tuning=Tuning(**tuning))


ENGINES = pytest.mark.parametrize(
    ("where", "engine"),
    [
        pytest.param("cpu", None, id="cpu"),
        pytest.param("cpu", ManualEngine, id="manual"),
        on_gpu("torch", TorchEngine),
        on_gpu("kernel", tuned(dma_bytes=1 << 40)),
        on_gpu("dma", tuned(dma_bytes=0)),
        on_gpu("dma-in-waves", tuned(dma_bytes=0, stage_bytes=16384, wave_bytes=1)),
        on_gpu("mixed", tuned(dma_bytes=512, stage_bytes=8192, wave_bytes=20000)),
        on_gpu("mixed-large", tuned(dma_bytes=6000, stage_bytes=65536, wave_bytes=200000)),
    ],
)
