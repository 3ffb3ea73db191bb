"""Gives each NCCL rank a GPU, which it may have to share."""


def card_environment(rank: int, local_rank: int, local_ranks: int, cards: int) -> dict[str, str]:
    """NCCL refuses two ranks of one host on one card, so where cards are too few each rank poses as a host."""
    if not cards:
        return {"LOCAL_RANK": str(local_rank)}
    as_host = {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return {"LOCAL_RANK": str(local_rank % cards), **(as_host if cards < local_ranks else {})}
