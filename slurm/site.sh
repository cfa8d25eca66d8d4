# shellcheck shell=bash
# Settings of your cluster. Every job reads this file, and nothing in it is guessed: as shipped, it sets nothing.
# Variables exported where you run sbatch work too. `epautotune doctor` lists a node's NICs and checks these names.

## Python. The default is the python3 of the environment in which you run sbatch.
# module load cuda
# export EPAUTOTUNE_PYTHON=/shared/venv/bin/python

## The cache and the journal, which must outlive the job for a requeue to resume.
# export EPAUTOTUNE_CACHE_DIR=/shared/epautotune-cache

## Ranks on each node. The default is the allocation's GPUs per node.
# export EPAUTOTUNE_RANKS_PER_NODE=4

## A container, through pyxis. The image must hold epautotune. The working folder, your home folder and
## EPAUTOTUNE_CACHE_DIR are mounted. This file's variables override the image's, except PATH.
# export EPAUTOTUNE_IMAGE=/shared/images/train.sqsh
# export EPAUTOTUNE_MOUNTS=/dev/infiniband:/dev/infiniband,/dev/gdrdrv:/dev/gdrdrv

## The Ethernet interface over which ranks find each other.
# export NCCL_SOCKET_IFNAME=eth0
# export GLOO_SOCKET_IFNAME=eth0
# export NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=eth0

## The NICs of the GPU fabric, without those for storage. V1 runs on NVSHMEM, and V2 on NCCL.
# export NVSHMEM_HCA_LIST=mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1
# export NCCL_IB_HCA==mlx5_0,mlx5_1,mlx5_2,mlx5_3
# export EP_NIC_NAME=mlx5_0  # the NIC whose rate V2's choice of SMs reads

## NVSHMEM outside the library path.
# export LD_LIBRARY_PATH=/opt/nvshmem/lib:${LD_LIBRARY_PATH:-}

## An InfiniBand service level.
# export NVSHMEM_IB_SL=1
# export EP_OVERRIDE_RDMA_SL=1

## RoCE only. Ask your network's owner for the values: a traffic class crashes the start-up on InfiniBand.
# export NVSHMEM_IB_GID_INDEX=3
# export NVSHMEM_IB_TRAFFIC_CLASS=106
# export NCCL_IB_GID_INDEX=3
# export NCCL_IB_TC=106

## AWS EFA, which needs builds of DeepEP, NVSHMEM or NCCL that are patched for it.
# export FI_PROVIDER=efa
# export NVSHMEM_REMOTE_TRANSPORT=libfabric NVSHMEM_LIBFABRIC_PROVIDER=efa  # V1
# export NCCL_GIN_TYPE=5 NCCL_SYM_GIN_KERNELS_ENABLE=0                      # V2
