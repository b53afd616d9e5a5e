"""FairMOT, which imports DCNv2's Python module ``dcn_v2`` and has no copy of it."""

from subpixel.compat.extensions.dcnv2_layers import DCN, DCNv2, dcn_v2_conv, dcn_v2_pooling
from subpixel.compat.hooks.stand_ins import by_name, missing

EXTRAS = by_name(DCN, DCNv2, dcn_v2_conv, dcn_v2_pooling)
EXTRAS |= {name: missing("dcn_v2", name) for name in ("DCNPooling", "DCNv2Pooling")}
