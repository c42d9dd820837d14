"""The operators and autograd formulas, through which torch sees a call."""
