"""`HybridEPBuffer`: the Python half of Hybrid-EP."""

import os
import warnings

import torch

from ._call import Call
from ._hybrid_config import Configurer, TokenType
from ._hybrid_runtime import Handle, Runtime
from ._machine import RELEASE, hosts_of
from ._rules import TRAP, ceil_to

if RELEASE != "hybrid":
    raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)

_PERMUTED = Handle.__slots__[:11]  # the entries of the two kinds of tuple
_UNPERMUTED = (*_PERMUTED[:5], *_PERMUTED[8:10])


def _pack(handle, names):
    return tuple(getattr(handle, name) for name in names)


def _unpack(call, handle, names):
    call.need(handle is not None, "a handle is given", error=AssertionError)
    call.need(len(handle) == len(names), f"the handle has {len(names)} entries", error=ValueError)
    return Handle(**dict(zip(names, handle, strict=True)))


def _routing(call, tokens, routing_map, probs, topk_idx, topk_weights, experts):
    if routing_map is not None:
        call.need(routing_map.dtype == torch.bool, "routing_map is bool", error=AssertionError)
    if routing_map is not None or topk_idx is None:
        return routing_map, probs
    call.need(experts is not None, "num_of_experts goes with topk_idx", error=AssertionError)
    call.need(((topk_idx >= 0) & (topk_idx < experts)).all(), "every id names an expert, so none is -1", TRAP)
    return indices_to_map(topk_idx, topk_weights, tokens, experts)


def indices_to_map(topk_idx, topk_weights, num_of_tokens, num_of_experts):
    blank, ids = torch.zeros(num_of_tokens, num_of_experts, dtype=torch.float32), topk_idx.long()
    return blank.scatter(1, ids, 1).bool(), None if topk_weights is None else blank.scatter(1, ids, topk_weights)


class HybridEPBuffer:
    def __init__(
        self, group, hidden_dim, max_num_of_tokens_per_rank, num_local_experts, use_fp8=False,
        num_sms_dispatch_api=None, num_sms_combine_api=None, num_sms_preprocessing_api=None, num_blocks_permute=None,
        num_blocks_unpermute=None, load_cached_kernels=False, use_shared_buffer=True, enable_custom_allgather=False,
        num_of_hybrid_ep_ranks_per_nvlink_domain=None, use_mnnvl=None,
    ):  # fmt: skip
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        hosts = hosts_of(group)
        reachable = hosts.count(hosts[self.rank])
        domain = int(os.environ.get("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", reachable))
        if domain != reachable:
            warnings.warn(f"a domain of {domain} ranks differs from the detected {reachable}", stacklevel=2)
        Call("buffer", group).need(self.group_size % domain == 0, "the domain divides the group", error=AssertionError)
        self.num_of_hybrid_ep_ranks_per_nvlink_domain, self.num_of_nodes = domain, self.group_size // domain
        self.node_rank, self.local_rank = divmod(self.rank, domain)
        self.configurer = Configurer(
            hidden_dim, max_num_of_tokens_per_rank, num_local_experts, domain, self.num_of_nodes, use_fp8,
            num_sms_dispatch_api, num_sms_combine_api, num_sms_preprocessing_api, num_blocks_permute,
            num_blocks_unpermute,
        )  # fmt: skip
        self.runtime = Runtime(
            group, self.configurer.buffer_config, self.local_rank, self.node_rank, self.group_size, "",
            load_cached_kernels, use_shared_buffer, enable_custom_allgather,
        )  # fmt: skip

    def empty_jit_cache(self):
        """Leaves every kernel in place, as the real one clears a folder that is not in use."""

    def update_template_config(
        self, hidden_dim=None, num_of_tokens_per_rank=None, num_local_experts=None, pad_multiple=None, use_fp8=None,
        fuse_permute_dispatch=False, **kwargs,
    ):  # fmt: skip
        base = self.configurer.buffer_config
        tokens = ceil_to(num_of_tokens_per_rank or 0, 16)
        base.max_num_of_tokens_per_rank = max(base.max_num_of_tokens_per_rank, tokens)
        config = self.configurer.get_default_config(fuse_permute_dispatch)
        given = {
            "hidden_dim": hidden_dim,
            "num_of_experts_per_rank": num_local_experts,
            "pad_multiple": max(pad_multiple or 1, 1),
            "token_data_type": None if use_fp8 is None else TokenType(bool(use_fp8)),
        }
        for name, value in ({name: value for name, value in given.items() if value is not None} | kwargs).items():
            setattr(config, name, value)
        self.configurer.adjust_template(config, fuse_permute_dispatch)
        Call("config").need(config.is_valid(fuse_permute_dispatch), "The config is not valid.", error=AssertionError)
        self.runtime.update_buffer(config)
        return config

    def dispatch(
        self, hidden, scaling_factor=None, topk_idx=None, topk_weights=None, num_of_experts=None, probs=None,
        routing_map=None, num_dispatched_tokens_tensor=None, num_dispatched_tokens=None, handle=None,
    ):  # fmt: skip
        call, (tokens, width) = Call("dispatch", self.group), hidden.shape
        call.need(
            routing_map is not None or num_of_experts is not None, "a map or num_of_experts", error=AssertionError
        )
        routing_map, probs = _routing(call, tokens, routing_map, probs, topk_idx, topk_weights, num_of_experts)
        if handle is None and routing_map is not None:
            config = self.update_template_config(hidden_dim=width, num_of_tokens_per_rank=tokens)
            handle = self.runtime.metadata_preprocessing(
                config=config, routing_map=routing_map, num_of_tokens_per_rank=tokens
            )
        else:
            handle = _unpack(call, handle, _UNPERMUTED)
        outputs = self.runtime.dispatch(
            hidden=hidden, probs=probs, scaling_factor=scaling_factor, handle=handle, with_probs=probs is not None
        )
        return *outputs, _pack(handle, _UNPERMUTED)

    def combine(self, hidden, probs=None, handle=None):
        handle = _unpack(Call("combine", self.group), handle, _UNPERMUTED)
        return self.runtime.combine(hidden=hidden, probs=probs, handle=handle, with_probs=probs is not None)

    def dispatch_with_permute(
        self, *, hidden, topk_idx=None, topk_weights=None, num_of_experts_per_rank=None, num_of_experts=None,
        use_fp8=None, routing_map=None, probs=None, scaling_factor=None, num_permuted_tokens=None, pad_multiple=None,
        handle=None, non_blocking=False, fuse_permute_dispatch=False, num_dispatched_tokens=None, use_host_meta=None,
    ):  # fmt: skip
        call, (tokens, width) = Call("dispatch", self.group), hidden.shape
        non_blocking = non_blocking if use_host_meta is None else not use_host_meta
        routing_map, probs = _routing(call, tokens, routing_map, probs, topk_idx, topk_weights, num_of_experts)
        if non_blocking:
            whole = num_permuted_tokens is not None and num_permuted_tokens % max(pad_multiple or 1, 1) == 0
            call.need(whole and num_permuted_tokens >= 0, "non-blocking: a padded row count", error=AssertionError)
        modes = {"pad_multiple": pad_multiple, "fuse_permute_dispatch": fuse_permute_dispatch}
        if handle is None:
            call.need(routing_map.size(0) == tokens, "the map has a row for each token", error=AssertionError)
            config = self.update_template_config(
                hidden_dim=width, num_of_tokens_per_rank=tokens, num_local_experts=num_of_experts_per_rank,
                use_fp8=use_fp8, **modes,
            )  # fmt: skip
            handle = self.runtime.metadata_preprocessing(
                config=config, routing_map=routing_map, num_of_tokens_per_rank=tokens, enable_permute=True,
                num_permuted_tokens=num_permuted_tokens, non_blocking=non_blocking, **modes,
            )  # fmt: skip
        else:
            handle = _unpack(call, handle, _PERMUTED)
            handle.num_permuted_tokens = num_permuted_tokens
        outputs = self.runtime.dispatch_with_permute(
            hidden=hidden, probs=probs, scaling_factor=scaling_factor, handle=handle, non_blocking=non_blocking,
            with_probs=probs is not None, **modes,
        )  # fmt: skip
        return *outputs, handle.padded_tokens_per_expert, _pack(handle, _PERMUTED)

    def combine_with_unpermute(
        self, *, hidden, probs=None, handle=None, pad_multiple=None, fuse_unpermute_combine=False,
        num_dispatched_tokens=None,
    ):  # fmt: skip
        return self.runtime.combine_with_unpermute(
            hidden=hidden, probs=probs, handle=_unpack(Call("combine", self.group), handle, _PERMUTED),
            pad_multiple=pad_multiple, fuse_unpermute_combine=fuse_unpermute_combine, with_probs=probs is not None,
        )  # fmt: skip
