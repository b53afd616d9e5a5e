"""One folder an operator.

Its ``__init__`` has the public function, with the specification and the argument checks. ``record`` says
what the frameworks need to know, each backend has a module, and ``samples`` has calls for checks and tests.
"""
