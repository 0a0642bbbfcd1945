"""From ATen operators to loop nests."""
