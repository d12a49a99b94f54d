"""What ranks tell each other beside the collectives: orders, failures and signs of life."""
