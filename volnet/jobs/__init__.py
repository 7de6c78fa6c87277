"""Jobs done block by block: tiling, the ledger of finished blocks, and running them."""
