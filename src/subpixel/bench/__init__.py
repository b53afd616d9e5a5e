"""The benchmark behind ``subpixel bench``.

``suite`` runs it and fills a ``results.Report``; ``targets``, ``tables`` and ``chart`` only read that.
"""
