"""The benchmark behind ``subpixel bench``.

``suite`` runs it and fills a ``results.Report``; ``tables`` and ``chart`` only read that.
"""
