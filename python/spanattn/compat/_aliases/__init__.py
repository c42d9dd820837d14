"""Each module here replaces itself with ours when it is imported under its own top-level name.

The `.dist-info` folders are for programs that ask whether the package is installed, and in which version.
"""
