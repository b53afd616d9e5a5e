"""One module for each kind of array, which is a ``core.call.Adapter`` and binds every operator's record."""
