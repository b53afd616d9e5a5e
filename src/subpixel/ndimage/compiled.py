"""What ``torch.compile`` cannot read, though it can record the tensor operations that come of it."""

import torch

from subpixel.ndimage import by_taps as eager

by_taps = torch.compiler.allow_in_graph(eager.run)
