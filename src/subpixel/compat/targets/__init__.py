"""One file for each row of ``hooks.table``: what a library or repository needs to run on subpixel."""
