"""What Hybrid-EP does in C++, with the names and arguments of `hybrid_ep_cpp`."""

import collections
import copy
import dataclasses
import math
import os
import warnings

import torch

from ._call import Call
from ._hybrid_config import BLOCKS, CHUNKS, SHAPE
from ._jit import Kernels
from ._machine import machine
from ._rules import ABORT, HANG, TRAP, ceil_to
from ._wire import Wire, add_up

_UNWRITTEN = 2**30
_built_here = collections.defaultdict(set)  # (process, cache folder) -> kernels


@dataclasses.dataclass(slots=True, eq=False)
class Handle:
    """The first three maps hold the double's own bookkeeping."""

    sparse_to_dense_map: torch.Tensor = None  # [tokens, ranks]: where each token goes
    rdma_to_attn_map: torch.Tensor = None  # [ranks]: the rows from each source
    attn_to_rdma_map: torch.Tensor = None  # [1]: which of the buffer's scans made this handle
    num_dispatched_tokens_tensor: torch.Tensor = None
    local_expert_routing_map: torch.Tensor = None
    dense_chunk_layout: torch.Tensor = None
    dense_to_expert_map: torch.Tensor = None  # [rows, local experts]: the permuted row, or -1
    tokens_per_expert: torch.Tensor = None
    num_of_tokens_per_rank: int = 0
    config: object = None
    overflow_flag: torch.Tensor = None
    padded_tokens_per_expert: torch.Tensor = None
    num_permuted_tokens: int = -1
    fresh: bool = False

    def pairs(self):
        """The received row, the local expert and the permuted row of every copy."""
        row, expert = (self.dense_to_expert_map >= 0).nonzero().T
        return row, expert, self.dense_to_expert_map[row, expert].long()


def _need_input(call, name, tensor, dtype=None):
    call.need(isinstance(tensor, torch.Tensor), f"{name} is a tensor", error=TypeError)
    call.need(tensor.is_contiguous(), f"{name} is contiguous", ABORT)
    call.need(dtype in (None, tensor.dtype), f"{name} is {dtype}", ABORT)


def _fields_ending(config, *endings):
    return config.pick(*SHAPE, *(name for name in config.__slots__ if name.endswith(endings)))


def _place(rows, targets, total, zeroed):
    """All bits are set, which is NaN, in the rows that nothing writes."""
    raw = torch.full((total, rows.size(1) * rows.element_size()), 255, dtype=torch.uint8)
    raw[:zeroed] = 0
    raw[targets] = rows.view(torch.uint8)
    return raw.view(rows.dtype)


def _lay_out(handle, chosen, pad_multiple, limit):
    """Give each pair of row and expert its permuted row. With a `limit`, those beyond it are dropped."""
    counts = chosen.sum(0)
    room = ceil_to(counts, handle.config.pad_multiple)
    starts = room.cumsum(0) - room
    targets = (starts + chosen.cumsum(0) - 1).masked_fill(~chosen, -1)
    if limit is not None:
        handle.overflow_flag[0] = bool((targets >= limit).any())
        targets = targets.masked_fill(targets >= limit, -1)
    handle.dense_to_expert_map, handle.tokens_per_expert = targets.int(), (targets >= 0).sum(0).int()
    handle.dense_chunk_layout = torch.zeros(1, dtype=torch.int32)
    handle.padded_tokens_per_expert = ceil_to(handle.tokens_per_expert.long(), max(pad_multiple or 1, 1))
    if handle.num_permuted_tokens < 0:
        handle.num_permuted_tokens = int(handle.padded_tokens_per_expert.sum())


class Runtime:
    def __init__(
        self, process_group, config, local_rank, node_rank, group_size, base_path, load_cached_kernels=False,
        use_shared_buffer=True, enable_custom_allgather=True,
    ):  # fmt: skip
        hidden, capacity, _, domain, _ = config.pick(*SHAPE)
        call = Call("buffer", process_group, api="hybrid", max_tokens=capacity, hidden=hidden, domain=domain)
        call.fields.update(dispatch_sms=config.num_of_blocks_dispatch_api, combine_sms=config.num_of_blocks_combine_api)
        call.fields.update(fp8=bool(config.token_data_type), custom_allgather=bool(enable_custom_allgather))
        call.need(domain <= 72, "at most 72 ranks in a domain", TRAP)
        self._allocated, self._local_rank, self._node_rank = copy.copy(config), local_rank, node_rank
        self._shared, self._custom_allgather, self._scans = use_shared_buffer, enable_custom_allgather, 0
        self._built = _built_here[os.getpid(), os.environ.get("HYBRID_EP_CACHE_DIR")]
        self._kernels = Kernels(self._built if load_cached_kernels else ())
        self._wire = Wire(call, process_group, (config.pick(*config.__slots__), self._shared, self._custom_allgather))

    def _open(self, op, config, tokens, **fields):
        sms, chunk = config.pick(f"num_of_blocks_{op}_api", f"num_of_tokens_per_chunk_{op}_api")
        fields.update(num_sms=sms, chunk=chunk, tokens=tokens, hidden=config.hidden_dim)
        return self._wire.open(op, api="hybrid", fp8=op == "dispatch" and bool(config.token_data_type), **fields)

    def _load(self, call, kernel, *key):
        self._kernels.load(call, kernel, *key)
        self._built |= self._kernels.loaded

    def _launch(self, call, config, permuting_blocks, *key):
        """Compile the call's kernel and check its grid. Returns what the ranks must agree on."""
        sms, chunk, fused = (call.fields[name] for name in ("num_sms", "chunk", "fused"))
        step = 32 if config.num_of_nodes > 1 else 16 if call.op == "dispatch" else 1
        call.need(chunk > 0 and chunk % step == 0, f"nvcc: the chunk is a multiple of {step}", error=RuntimeError)
        call.need(config.num_of_nodes <= 33, "nvcc: at most 33 domains", error=RuntimeError)
        key = *key, call.fields["with_topk"], fused, call.fields["non_blocking"]
        self._load(call, call.op, *key)
        call.need(sms > 0 and (permuting_blocks > 0 or not call.fields["permute"]), "a grid has blocks", ABORT)
        call.need(sms + fused * permuting_blocks <= machine().num_sms, "every block gets an SM", HANG)
        call.need(config.is_valid(fused), "fused: the three chunks are equal", HANG)
        return *key, call.fields["permute"], call.fields["tokens"]

    def update_buffer(self, config):
        have, across = self._allocated, config.num_of_nodes > 1
        before = have.pick(*have.__slots__)
        for name in (*SHAPE, *(BLOCKS if across else BLOCKS[:1])):
            setattr(have, name, max(getattr(have, name), getattr(config, name)))
        for name in CHUNKS:
            setattr(have, name, getattr(config, name))
        if not self._shared:
            have.token_data_type = min(have.token_data_type, config.token_data_type)
        if before == (after := have.pick(*have.__slots__)):
            return False
        if across:
            warnings.warn("Reallocating HybridEP buffers in multi-node mode is very slow", stacklevel=2)
        call = self._wire.open("realloc", api="hybrid", max_tokens=have.max_num_of_tokens_per_rank)
        call.accept()
        self._wire.meet(call, after)
        return True

    def metadata_preprocessing(
        self, *, config, routing_map, num_of_tokens_per_rank, num_permuted_tokens=None, pad_multiple=None,
        enable_permute=False, fuse_permute_dispatch=False, non_blocking=False,
    ):  # fmt: skip
        tokens, (_, _, local, domain, domains) = num_of_tokens_per_rank, config.pick(*SHAPE)
        modes = {"permute": enable_permute, "fused": fuse_permute_dispatch, "non_blocking": non_blocking}
        call, ranks = self._open("dispatch", config, tokens, cached=False, **modes), domain * domains
        limit = -1 if num_permuted_tokens is None else num_permuted_tokens
        call.need_ints(num_permuted_tokens=limit, pad_multiple=pad_multiple or 0)
        _need_input(call, "routing_map", routing_map)
        call.need(routing_map.size(-1) == local * ranks, "the map has local experts x ranks columns", ABORT)
        gathers_itself = self._custom_allgather and domains == 1
        call.need(not gathers_itself or routing_map.numel() % 16 == 0, "the map is a multiple of 16 bytes", ABORT)
        tail = tokens % config.num_of_tokens_per_chunk_dispatch_api
        call.need(tail * domain % 4 == 0, "TMA 16B alignment error: (tokens % chunk) x domain % 4", error=RuntimeError)
        call.need(tokens > 0 and routing_map.shape[:-1] == (tokens,), "the map has a row a token, at least one", TRAP)
        chunk, threads = (
            config.num_of_tokens_per_chunk_preprocessing_api,
            config.num_of_threads_per_block_preprocessing_api,
        )
        call.need(chunk > 0 or not enable_permute, "no chunk is 0", ABORT)
        key = *_fields_ending(config, "preprocessing_api", "pad_multiple"), enable_permute, non_blocking
        self._load(call, "scan", *key)
        call.need(config.num_of_blocks_preprocessing_api > 0 and 0 < threads <= 1024, "the scan can be launched", ABORT)
        call.need(threads % 32 == 0, "the scan has whole warps", TRAP)

        self._wire.meet(call, (*key, tokens))
        sent = routing_map.view(tokens, ranks, local).transpose(0, 1).contiguous()
        wanted = self._wire.swap(call, torch.empty_like(sent), sent)  # [source, token, local expert]
        chosen, self._scans = wanted[wanted.any(2)], self._scans + 1
        handle = Handle(
            sent.any(2).T.contiguous(), wanted.any(2).sum(1), torch.tensor([self._scans]),
            torch.tensor([len(chosen)], dtype=torch.int32), torch.ones(tokens * ranks, local, dtype=torch.bool),
            num_of_tokens_per_rank=tokens, config=copy.copy(config), num_permuted_tokens=int(limit), fresh=True,
            overflow_flag=torch.tensor([_UNWRITTEN], dtype=torch.int32),
        )  # fmt: skip
        if enable_permute:
            _lay_out(handle, chosen, pad_multiple, limit if non_blocking else None)
        else:
            handle.local_expert_routing_map[: len(chosen)] = chosen
        return handle

    def _send(self, handle, hidden, probs, scales, **modes):
        config, tokens, in_rank = handle.config, handle.num_of_tokens_per_rank, handle.sparse_to_dense_map
        call = self._open("dispatch", config, tokens, cached=not handle.fresh, with_topk=probs is not None, **modes)
        call.need_ints(num_permuted_tokens=handle.num_permuted_tokens)
        call.fields["pad"] = config.pad_multiple
        width, _, *experts = config.pick(*SHAPE)
        _need_input(call, "hidden", hidden)
        if probs is not None:
            _need_input(call, "probs", probs, torch.float32)
            call.need(probs.shape == (tokens, math.prod(experts)), "probs is [tokens, experts]", TRAP)
        if config.token_data_type:
            call.need(scales is not None, "FP8 comes with scaling_factor", ABORT)
            _need_input(call, "scaling_factor", scales)
            fits = scales.shape == (tokens, width // 128) and scales.element_size() == 4
            call.need(fits, "scaling_factor has 4 bytes for every 128 of a row", TRAP)
        call.need(hidden.element_size() == 2 - config.token_data_type, "hidden is of the config's type", TRAP)
        call.need(hidden.shape == (tokens, width), "hidden has the shape of the handle's dispatch", TRAP)
        call.need(config.num_of_in_flight_s2g_dispatch_api >= 0, "nvcc: no negative count", error=RuntimeError)
        key = _fields_ending(config, "dispatch_api", "blocks_permute", "pad_multiple", "data_type")
        agreed = *self._launch(call, config, config.num_of_blocks_permute, *key), handle.attn_to_rdma_map
        if handle.fresh:
            call.fields["ranks_per_token"] = int(in_rank.sum()) / tokens
        columns = hidden, probs, scales.view(torch.float32) if config.token_data_type else None
        return call, *self._wire.scatter(call, agreed, in_rank, columns, handle.rdma_to_attn_map)[0]

    def dispatch(self, *, hidden, probs=None, scaling_factor=None, handle, with_probs):
        modes = {"permute": False, "fused": False, "non_blocking": False}
        call, rows, probs, scales = self._send(handle, hidden, probs if with_probs else None, scaling_factor, **modes)
        call.deliver(rows)
        return rows, probs.chunk(handle.config.num_of_nodes, 1)[self._node_rank].clone() if with_probs else None, scales

    def dispatch_with_permute(
        self, *, hidden, probs=None, scaling_factor=None, handle, pad_multiple=None, fuse_permute_dispatch=False,
        non_blocking=False, with_probs=False,
    ):  # fmt: skip
        modes = {"permute": True, "fused": bool(fuse_permute_dispatch), "non_blocking": bool(non_blocking)}
        call, rows, probs, scales = self._send(handle, hidden, probs if with_probs else None, scaling_factor, **modes)
        config, total, (row, expert, target) = handle.config, int(handle.num_permuted_tokens), handle.pairs()
        used = int(ceil_to(handle.tokens_per_expert, config.pad_multiple).sum())
        pad = config.pad_multiple if fuse_permute_dispatch else max(pad_multiple or 1, 1)
        call.need(used <= total, "num_permuted_tokens covers the padded rows", TRAP)
        call.need(pad in (1, config.pad_multiple), "pad_multiple is that of the handle's dispatch", TRAP)
        where = target, total, used * (pad > 1)
        rows = _place(rows.view(torch.uint8)[row].view(rows.dtype), *where)
        if with_probs:
            first = self._wire.group.rank() * config.num_of_experts_per_rank
            probs = _place(probs[row, first + expert][:, None], *where).flatten()
        call.deliver(rows)
        return rows, probs, None if scales is None else _place(scales[row], *where)

    def _return(self, handle, hidden, probs, permute, fused):
        config, tokens, in_rank = handle.config, handle.num_of_tokens_per_rank, handle.sparse_to_dense_map
        width, capacity, local, domain, domains = config.pick(*SHAPE)
        rows, group = int(handle.num_dispatched_tokens_tensor), config.num_of_tokens_per_group_combine_api
        call = self._open("combine", config, tokens, cached=True, with_topk=probs is not None, rows=rows)
        call.fields.update(group=group, permute=permute, fused=fused, non_blocking=False)
        row, expert, target = handle.pairs() if permute else (None, None, torch.arange(rows))
        read = int(target.max()) + 1 if len(target) else 0
        _need_input(call, "hidden", hidden)
        call.need(hidden.element_size() == 2, "hidden has 2-byte elements", ABORT)
        call.need(hidden.dtype == torch.bfloat16, "hidden is BF16", ABORT if permute and not fused else TRAP)
        call.need(hidden.shape[1:] == (width,) and len(hidden) >= read, "hidden has the dispatch's rows", TRAP)
        if probs is not None:
            _need_input(call, "probs", probs, torch.float32)
            columns = 1 if permute else local * domain
            call.need(permute or not probs.numel() or probs.shape[1:] == (columns,), "probs spans the domain", ABORT)
            call.need(probs.numel() >= read * columns, "probs has the dispatch's rows", TRAP)
            probs = probs.detach().view(-1, columns)[target]
        divides = group > 0 and call.fields["chunk"] % group == 0
        call.need(divides, "nvcc: the group divides the chunk", error=RuntimeError)
        call.need(capacity % call.fields["chunk"] == 0, "nvcc: the chunk divides the capacity", error=RuntimeError)
        key = _fields_ending(config, "combine_api", "unpermute", "unpermute_block")
        agreed = *self._launch(call, config, config.num_of_blocks_unpermute, *key), handle.attn_to_rdma_map

        hidden = hidden.detach()[target]
        if permute:
            hidden = torch.zeros(rows, width, dtype=torch.float32).index_add_(0, row, hidden.float()).bfloat16()
        if probs is not None:
            spread = probs.new_zeros(rows, domains, local * domain)
            if permute:
                spread[row, self._node_rank, self._local_rank * local + expert] = probs[:, 0]
            else:
                spread[:, self._node_rank] = probs
            probs = spread.flatten(1)
        (hidden, probs), _, _ = self._wire.exchange(
            call, agreed, torch.arange(rows), handle.rdma_to_attn_map, (hidden, probs), in_rank.sum(0)
        )
        hidden = add_up(hidden, in_rank, domain if domains > 1 else 0)
        call.deliver(hidden)
        return hidden, None if probs is None else add_up(probs, in_rank)

    def combine(self, *, hidden, probs=None, handle, with_probs):
        return self._return(handle, hidden, probs if with_probs else None, False, False)

    def combine_with_unpermute(
        self, *, hidden, probs=None, handle, pad_multiple=None, fuse_unpermute_combine=False, with_probs=False
    ):
        return self._return(handle, hidden, probs if with_probs else None, True, bool(fuse_unpermute_combine))
