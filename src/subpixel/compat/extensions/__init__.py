"""Classes and functions that other code receives unwrapped, so that users' pickles name them by this path.

Moving or renaming one would keep those pickles from loading.
"""
