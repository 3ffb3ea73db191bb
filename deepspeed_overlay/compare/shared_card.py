"""Lets several NCCL ranks run on one GPU."""


def pose_as_host(rank: int | str) -> dict[str, str]:
    """The environment for ``rank``. NCCL refuses two ranks of one host on one card, so each poses as a host."""
    return {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
