"""Hybrid-EP's settings: their defaults and variables, and how they are lowered to fit shared memory."""

import dataclasses
import enum
import os
import re

from ._call import Call
from ._machine import machine
from ._rules import ABORT, SHARED_BYTES, ceil_to

TokenType = enum.IntEnum("APP_TOKEN_DATA_TYPE", "UINT16 UINT8", start=0)
SHAPE = "hidden_dim", "max_num_of_tokens_per_rank", "num_of_experts_per_rank", "num_of_ranks_per_node", "num_of_nodes"
BLOCKS = "num_of_blocks_preprocessing_api", "num_of_blocks_dispatch_api", "num_of_blocks_combine_api"
CHUNKS = "num_of_tokens_per_chunk_dispatch_api", "num_of_tokens_per_chunk_combine_api"
# The fields that the variable of the same name, in capitals, sets.
_DEFAULTS = {f"num_of_{name}": value for name, value in {
    "tokens_per_chunk_preprocessing_api": 64, "threads_per_block_preprocessing_api": 256,
    "tokens_per_chunk_dispatch_api": 64, "stages_dispatch_api": 10, "in_flight_s2g_dispatch_api": 8,
    "additional_in_flight_s2g_dispatch_api": 6, "stages_permute_block_dispatch_api": 10,
    "in_flight_s2g_permute_block_dispatch_api": 8, "tokens_per_chunk_combine_api": 64,
    "tokens_per_group_combine_api": 4, "stages_g2s_combine_api": 10, "stages_s2g_combine_api": 2,
    "additional_in_flight_s2g_combine_api": 2, "stages_g2s_unpermute_block": 2, "stages_s2g_unpermute_block": 2,
    "additional_in_flight_s2g_unpermute_block_combine_api": 2,
}.items()}  # fmt: skip


def _from_variable(field, default):
    """As C's atoi, which reads anything but a number as 0."""
    number = re.match(r"\s*[-+]?\d+", os.environ.get(field.upper(), str(default)))
    return int(number[0]) if number else 0


class _Struct:
    __slots__ = ()

    def __setattr__(self, name, value):
        Call("config").need_ints(**{name: value})
        object.__setattr__(self, name, value)

    def pick(self, *names):
        return tuple(int(getattr(self, name)) for name in names)

    def is_valid(self, fuse_permute_dispatch=False):
        hidden, capacity, local, domain, domains = self.pick(*SHAPE)
        if fuse_permute_dispatch and len(set(self.pick(*CHUNKS, "num_of_tokens_per_chunk_preprocessing_api"))) > 1:
            return False
        aligned = local * domain % 4 == self.num_of_tokens_per_chunk_dispatch_api * domain % 4 == 0
        return aligned and hidden % (512 if self.token_data_type else 16) == 0 and (domains == 1 or capacity <= 21844)


def _struct(name, *fields):
    fields = [(field, int, 0) for field in (*SHAPE, *BLOCKS, "token_data_type", *fields)]
    return dataclasses.make_dataclass(name, fields, bases=(_Struct,), slots=True, eq=False)


BufferConfig = _struct("BufferConfig", *CHUNKS)
HybridEpConfigInstance = _struct(
    "HybridEpConfigInstance", *_DEFAULTS, "pad_multiple", "num_of_blocks_permute", "num_of_blocks_unpermute"
)


def _need_chunks(config):
    Call("config").need(all(config.pick(*CHUNKS)), "no chunk is 0", ABORT)  # an integer division by zero


def _shared_bytes(config):
    """Of dispatch and of combine, leaving out padding and a few hundred bytes of flags."""
    hidden, _, local, domain, domains = config.pick(*SHAPE)
    probs, row = 4 * local * domain, hidden + hidden // 32 if config.token_data_type else 2 * hidden
    dispatch = config.num_of_stages_dispatch_api * (row + probs + 16)
    stages = config.num_of_stages_g2s_combine_api + config.num_of_stages_s2g_combine_api
    combine = stages * (2 * hidden + probs) * min(domains, 2)
    combine += config.num_of_stages_s2g_combine_api * probs * (domains - 1)
    return dispatch + 8 * config.num_of_tokens_per_chunk_dispatch_api * domain, combine


class Configurer:
    def __init__(
        self, hidden_dim, max_num_of_tokens_per_rank, num_local_experts, num_of_ranks_per_node, num_of_nodes,
        use_fp8=False, num_sms_dispatch_api=None, num_sms_combine_api=None, num_sms_preprocessing_api=None,
        num_blocks_permute=None, num_blocks_unpermute=None,
    ):  # fmt: skip
        call, usual = Call("config"), 24 if num_of_nodes == 1 else 8
        asked = (num_sms_preprocessing_api, 108), (num_sms_dispatch_api, usual), (num_sms_combine_api, usual)
        self.buffer_config = config = BufferConfig(
            hidden_dim, max(max_num_of_tokens_per_rank, 512), num_local_experts, num_of_ranks_per_node, num_of_nodes,
            *(default if sms is None else sms for sms, default in asked), TokenType(bool(use_fp8)),
            *(_from_variable(chunk, _DEFAULTS[chunk]) for chunk in CHUNKS),
        )  # fmt: skip
        self._permuting_blocks = num_blocks_permute, num_blocks_unpermute
        call.need(max(config.pick(*BLOCKS[1:])) <= machine().num_sms, "the SM counts fit the GPU", ABORT)
        _need_chunks(config)
        self._round_up_capacity(config)
        call.need(config.is_valid(), "The buffer config is not valid.", error=RuntimeError)

    def _round_up_capacity(self, config):
        step = max(config.num_of_tokens_per_chunk_combine_api, 1)
        config.max_num_of_tokens_per_rank = ceil_to(config.max_num_of_tokens_per_rank, step)

    def get_default_config(self, fuse_permute_dispatch=False):
        base, sms = self.buffer_config, machine().num_sms
        defaults = _DEFAULTS | ({"num_of_stages_g2s_combine_api": 5} if base.num_of_nodes > 1 else {})
        fields = {name: _from_variable(name, default) for name, default in defaults.items()}
        fields |= {name: getattr(base, name) for name in (*SHAPE, *BLOCKS, "token_data_type")}
        names = "num_of_blocks_permute", "num_of_blocks_unpermute"
        for name, asked, taken in zip(names, self._permuting_blocks, base.pick(*BLOCKS[1:]), strict=True):
            usual = min(108, sms - taken) if fuse_permute_dispatch else 16 * sms
            fields[name] = usual if asked is None or asked < 0 else asked
        return HybridEpConfigInstance(pad_multiple=1, **fields)

    def adjust_template(self, config, fuse_permute_dispatch=False):
        _need_chunks(config)
        self._round_up_capacity(config)
        while _shared_bytes(config)[0] > SHARED_BYTES and config.num_of_stages_dispatch_api > 2:
            config.num_of_stages_dispatch_api -= 1
        queues = ["num_of_stages_g2s_combine_api", "num_of_stages_s2g_combine_api"]
        while _shared_bytes(config)[1] > SHARED_BYTES and max(config.pick(*queues)) > 2:
            setattr(config, queues[0], max(getattr(config, queues[0]) - 1, 2))
            queues.reverse()
        for name in queues:
            setattr(config, name, max(getattr(config, name) // 2 * 2, 2))
        for name, stages in (
            ("num_of_in_flight_s2g_dispatch_api", config.num_of_stages_dispatch_api),
            ("num_of_additional_in_flight_s2g_dispatch_api", config.num_of_stages_dispatch_api),
            ("num_of_additional_in_flight_s2g_combine_api", config.num_of_stages_s2g_combine_api),
        ):
            setattr(config, name, min(getattr(config, name), stages - 1))
        fits = max(_shared_bytes(config)) <= SHARED_BYTES
        Call("config").need(fits, "Cannot fit kernels into shared memory", error=RuntimeError)
        base = self.buffer_config
        base.max_num_of_tokens_per_rank = max(base.max_num_of_tokens_per_rank, config.max_num_of_tokens_per_rank)
