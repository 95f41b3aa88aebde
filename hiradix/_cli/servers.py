"""The servers that a command can be given."""

from enum import StrEnum

from hiradix.integrations.sglang._releases import SERVER as SGLANG
from hiradix.integrations.vllm._releases import SERVER as VLLM


class ServerName(StrEnum):
    SGLANG = "sglang"
    VLLM = "vllm"


SERVERS = {ServerName.SGLANG: SGLANG, ServerName.VLLM: VLLM}
