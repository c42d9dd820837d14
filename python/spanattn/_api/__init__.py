"""The public functions. Each reads its arguments, and passes them down."""
