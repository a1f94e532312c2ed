"""The zip archives of torch.save, and the pickles in them."""
