"""A comparison: the runs that it is made of, and what may be concluded from them."""
