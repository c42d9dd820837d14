"""Running a call on real tensors: in the C library, through ctypes, or in `portable`."""
