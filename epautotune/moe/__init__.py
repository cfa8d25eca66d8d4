"""Differentiable dispatch and combine, and an MoE layer built on them."""
