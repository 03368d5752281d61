"""Methods, losses and networks by name, and the code of users that adds to them."""
