"""Each module here replaces itself with ours when it is imported under its own top-level name."""
