"""Peak dense 16-bit FLOP/s of GPUs, from NVIDIA's data sheets (fp32 accumulation, no sparsity)."""

# By short name: the peak, and the exact names that the driver reports for that card.
CARDS: dict[str, tuple[float, tuple[str, ...]]] = {
    "t4": (65e12, ("Tesla T4",)),
    "3090": (71e12, ("NVIDIA GeForce RTX 3090",)),
    "4090": (165.2e12, ("NVIDIA GeForce RTX 4090",)),
    "5090": (209.5e12, ("NVIDIA GeForce RTX 5090",)),
    "a100": (
        312e12,
        ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe"),
    ),
    "h100": (989e12, ("NVIDIA H100 80GB HBM3",)),
    "h100-pcie": (756e12, ("NVIDIA H100 PCIe",)),
    "h200": (989e12, ("NVIDIA H200",)),
}


def peak_flops(card: str) -> float | None:
    """The peak of a card by its short or exact name. Similar names are not guessed at."""
    for short, (peak, names) in CARDS.items():
        if card.lower() == short or card in names:
            return peak
    return None


def memory_gb(card: str) -> int | None:
    """The most memory that a card of this short name comes with."""
    sizes = {
        "t4": 16,
        "3090": 24,
        "4090": 24,
        "5090": 32,
        "a100": 80,
        "h100": 80,
        "h100-pcie": 80,
        "h200": 141,
    }
    return sizes.get(card.lower())
